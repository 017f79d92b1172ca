#pragma once

#include <google/protobuf/struct.pb.h>

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

using NamedSizes = std::map<std::string, int64_t>;

// The model that transformers builds from a config.json, with its loss and `mtp` depths of
// multi-token prediction, in bf16 and with the symbolic dimensions `batch` and `seq`. Parameters
// have transformers' names. `dims` are those of --dim: with `images` a vision tower runs, and with
// `decoder_seq` T5 has two lengths.
//
// UNIMPLEMENTED means that the config may be sound, but its type, its class or one of its options
// is not built in.
absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& fields, int mtp = 0,
                                            const NamedSizes& dims = {});

}  // namespace shardwright
