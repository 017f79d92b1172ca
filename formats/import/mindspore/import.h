// From MindIR, which mindspore.export writes, to a graph. Operators have MindSpore's scoped names.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// Even if it is cut off.
bool LooksLikeMindIr(std::string_view bytes);

absl::StatusOr<v1::Graph> ImportMindIr(std::string_view bytes);

}  // namespace shardwright
