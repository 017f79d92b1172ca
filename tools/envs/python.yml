# Python for the end-to-end tests and `./dev python`.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytest=9.1.1
  - pytorch-cpu=2.10
  - transformers=5.17.0
  - onnx=1.21.0
