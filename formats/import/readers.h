// From the files that users name to the protos. Errors start with the file's name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/cluster.pb.h"
#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

// The file that ReadModel() reads, and whether ReadCluster() reads one.
std::string ModelFile(const std::string& path);
bool IsClusterFile(const std::string& text);

// Recognised by content: a native graph as JSON or binary, ONNX, a Paddle program, MindIR, or a
// Hugging Face config.json or the folder that holds one. Unlike LoadModel(), it fetches nothing and
// runs nothing.
absl::StatusOr<v1::Graph> ReadModel(const std::string& path);

// The same from a file's contents. A config that is not built in is UNIMPLEMENTED. `mtp` and
// `dims` are the job's, on which a config's graph depends.
absl::StatusOr<v1::Graph> ParseModel(std::string_view bytes, int mtp = 0,
                                     const std::map<std::string, int64_t>& dims = {});

// A cluster file, ours or Paddle's; or the short form NODESxPER_NODExDEVICE or PER_NODExDEVICE.
absl::StatusOr<v1::Cluster> ReadCluster(const std::string& path_or_short_form);

absl::StatusOr<v1::Plan> ReadPlan(const std::string& path);

}  // namespace shardwright
