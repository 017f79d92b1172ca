// Pictures and comparisons of plans.
#pragma once

#include <string>

#include "costmodel/step/step_events.h"
#include "shardwright/v1/explanation.pb.h"
#include "shardwright/v1/plan.pb.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

// A plan as one HTML page. It needs no network, and all but its search and zoom need no script.
struct Report {
  const v1::Plan& plan;  // As this release estimates it, so it is whole and consistent.
  const StepEvents& step_events;
  const v1::FrontierResponse& frontier;
  const v1::ScalingResponse& scaling;
  const v1::CompareResponse& comparison;
};

std::string ToHtml(const Report& report);

// A plan for other programs to draw.
//
// In the Trace Event format, which Perfetto and chrome://tracing open. A process is a pipeline
// rank.
std::string ToChromeTrace(const v1::Plan& plan, const StepEvents& step_events);

// For Graphviz. An edge has its tensor's layout, and is red if the tensor is redistributed.
std::string ToDot(const v1::Plan& plan);

// What differs between two plans. Each step is cut into parts that add up to it: for like
// operators their compute, their blocking collectives, and a share of what background collectives
// add; then the bubbles, the host, and the rest.
v1::Difference Compare(const v1::Plan& before, const v1::Plan& after);

}  // namespace shardwright
