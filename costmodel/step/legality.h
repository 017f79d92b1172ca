#pragma once

#include "absl/status/status.h"
#include "costmodel/step/sharding.h"

namespace shardwright {

// Checks that each operator's strategy follows from its rule, and that parameters and outputs lie
// in ways that keep the loss and every gradient those of the unsharded model.
absl::Status CheckLegal(const Model& model, const Sharding& sharding);

}  // namespace shardwright
