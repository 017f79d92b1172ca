#pragma once

#include <google/protobuf/struct.pb.h>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// The model that transformers builds from a config.json, with its loss and `mtp` layers of
// multi-token prediction, in bf16 and with the symbolic dimensions `batch` and `seq`. Parameters
// have transformers' names.
//
// UNIMPLEMENTED means that the config may be sound, but its type or class is not built in.
absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& fields, int mtp = 0);

}  // namespace shardwright
