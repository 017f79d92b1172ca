// The calls by name, from a request's bytes to a response's.
#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "service/api/call_limits.h"
#include "service/api/frame.h"

namespace shardwright {

// `method` is that of PlannerService, but not StreamPlan: Plan gives the same updates.
absl::StatusOr<std::string> Answer(std::string_view method, std::string request,
                                   const CallLimits& limits,
                                   absl::FunctionRef<void(Frame, const std::string&)> update);

}  // namespace shardwright
