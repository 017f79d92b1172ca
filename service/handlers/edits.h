// The way from one conventional layout to another, as edits of a trainer's settings.
#pragma once

#include "formats/proto/saved_plan.h"
#include "service/api/call_limits.h"
#include "shardwright/v1/explanation.pb.h"

namespace shardwright {

// Sets the `edits` and the `trainer` of `difference`. `job` is that of `before`. If there can be
// none although a plan names a trainer, a warning says what to do.
void AddEdits(const v1::PlanRequest& job, const v1::Plan& before, const v1::Plan& after,
              const CallLimits& limits, v1::Difference& difference);

}  // namespace shardwright
