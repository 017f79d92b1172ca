// The result of each call as text for people.
#pragma once

#include <string>

#include "shardwright/v1/cluster.pb.h"
#include "shardwright/v1/explanation.pb.h"
#include "shardwright/v1/operator.pb.h"
#include "shardwright/v1/plan.pb.h"
#include "shardwright/v1/planner_service.pb.h"
#include "shardwright/v1/solve.pb.h"

namespace shardwright {

std::string SummarizePlan(const v1::Plan& plan);

// For a search that found nothing that fits: the least memory, what fills it, and what would help.
std::string ExplainNoFit(const v1::Plan& plan);

std::string Summarize(const v1::Explanation& explanation, const v1::Plan& plan);
std::string Summarize(const v1::Difference& difference);

std::string Summarize(const v1::FrontierResponse& front);
std::string Summarize(const v1::ScalingResponse& scaling);
std::string Summarize(const v1::CompareResponse& comparison);

// What a cluster was calibrated on, the fit's errors, and the constants that moved.
std::string SummarizeCalibration(const v1::Cluster& cluster);

std::string Summarize(const v1::OperatorDescription& op);

std::string Summarize(const v1::InspectResponse& model);
std::string Summarize(const v1::ListOpsResponse& ops);
std::string Summarize(const v1::ListDevicesResponse& devices);
std::string Summarize(const v1::ListStrategiesResponse& op);

// Its last line is the assignment, as the IOPDDL contest's evaluator reads it.
std::string Summarize(const v1::Solution& solution);

// One line, with no line break.
std::string DescribeProgress(const v1::Solution& solution);

}  // namespace shardwright
