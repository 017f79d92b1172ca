// Each target takes bytes the way that the product does, and as far as it does.
#pragma once

#include <string>
#include <string_view>

#include "service/api/call_limits.h"
#include "shardwright/v1/planner_service.pb.h"
#include "tests/fuzz/mutator.h"

namespace shardwright::fuzz {

// Each says whether the input was accepted. They need the working folder that WriteSeeds() makes.
bool RunModel(std::string_view input);
bool RunPlanOrCluster(std::string_view input);
bool RunProblem(std::string_view input);
bool RunMeasurements(std::string_view input);
bool RunText(std::string_view input);
// The name of a call, a line break, and the request.
bool RunRequest(std::string_view input);

void ChangeModel(Mutator& mutator, std::string& input);
void ChangeRequest(Mutator& mutator, std::string& input);
inline void ChangeText(Mutator& mutator, std::string& input) { mutator.ChangeText(input); }

struct Target {
  std::string_view name;
  bool (*run)(std::string_view input);
  void (*change)(Mutator& mutator, std::string& input);
};

inline constexpr Target kTargets[] = {
    {"models", RunModel, ChangeModel},    {"plans", RunPlanOrCluster, ChangeText},
    {"problems", RunProblem, ChangeText}, {"measurements", RunMeasurements, ChangeText},
    {"texts", RunText, ChangeText},       {"requests", RunRequest, ChangeRequest},
};

inline constexpr const char* kExportFormats[] = {
    "jax",  "torch",    "paddle",     "mindspore", "mindspore-strategy",
    "onnx", "megatron", "torchtitan", "schedule",  "trace",
    "dot",  "json",     "summary",    "deepspeed", "accelerate"};

// One thread. Time is counted in the times that a search asks for it, so a run repeats.
CallLimits BriefLimits();

// The path of a file that holds `input`, until the next call.
std::string AsFile(std::string_view input);

std::string AsUtf16(std::string_view ascii);

// The seed model whose graph has this name, or else the first.
const v1::Graph& KnownGraph(std::string_view name);

}  // namespace shardwright::fuzz
