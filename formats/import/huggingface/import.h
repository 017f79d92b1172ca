#pragma once

#include <google/protobuf/struct.pb.h>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// The causal language model that transformers builds from a config.json, with its loss, in bf16 and
// with the symbolic dimensions `batch` and `seq`. Parameters have transformers' names.
absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& config);

}  // namespace shardwright
