// The answers of `inspect`, `ops` and `strategies` as text for people.
#pragma once

#include <string>

#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

std::string Summarize(const v1::InspectResponse& model);
std::string Summarize(const v1::ListOpsResponse& ops);
std::string Summarize(const v1::ListStrategiesResponse& op);

}  // namespace shardwright
