#pragma once

#include <vector>

#include "passes/model.h"

namespace shardwright {

// Given a model's graph and parts, and a rule for each operator, fills in the rest: where gradients
// flow, which operators are mere views, and the values with their uses.
void TraceDataflow(Model& model, std::vector<Rule> rules);

}  // namespace shardwright
