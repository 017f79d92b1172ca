// Why a plan has each of its collectives.
#pragma once

#include <string_view>
#include <vector>

#include "shardwright/v1/plan.pb.h"

namespace shardwright {

inline constexpr std::string_view kExpertDispatch = "(expert dispatch and combine)";

// By collective, the parallelism that needs it, such as kExpertDispatch or "(weight gathers)". It
// goes by the layouts, so the mesh's axes may have any names.
std::vector<std::string_view> CausesOfCollectives(const v1::Plan& plan);

}  // namespace shardwright
