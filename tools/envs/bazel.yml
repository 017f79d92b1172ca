# Bazel stands alone: its package pins an older gRPC and protobuf than libonnx needs.
channels: [conda-forge]
dependencies:
  - bazel=7.7.1
