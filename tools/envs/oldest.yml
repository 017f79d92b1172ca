# The oldest PyTorch that the package supports, for ./dev test --oldest.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytest=9.1.1
  - pytest-xdist=3.8.0
  - pytorch-cpu=2.10
  - torchvision=0.26.0
  - transformers=5.17.0
  - onnx=1.21.0
  - jax=0.10.2
  - jaxlib=0.10.2=cpu*
  - grpcio=1.78.1
