# Python for the end-to-end tests, `./dev python`, the PyTorch benchmarks and the wheel.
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
  - hatchling=1.32.4
  - pip
