// Step times from what Megatron, NeMo, torchtitan, DeepSpeed and transformers' Trainer print.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/trainers/settings.h"
#include "shardwright/v1/measurements.pb.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

// One start of a job. A log may hold several.
struct LoggedRun {
  // In the order of trust. A run keeps the readings of only one.
  enum Format : uint8_t { kMegatron, kNemo, kTorchtitan, kPipeline, kDeepSpeed, kProgressBar };
  struct Reading {
    int64_t step = 0;
    // Seconds a step; but tokens a second a device from torchtitan, and samples a second from
    // DeepSpeed.
    double value = 0;
    int64_t batch = 0;       // If the line has it.
    bool disturbed = false;  // It takes in an evaluation, a checkpoint or a skipped update.
  };

  Format format = kProgressBar;
  std::vector<Reading> readings;
  // What each trainer prints of its settings. Megatron-Bridge's are under Megatron's names.
  trainers::Settings megatron, deepspeed, torchtitan, trainer;
  bool bridge = false;
};

// Those with any reading. None if the text is no such log.
std::vector<LoggedRun> ParseTrainerLog(std::string_view text);

// What the user says of the job that wrote a log.
struct LoggedJob {
  std::string model, from;    // As the flags --model and --from. Either may be empty.
  v1::EvaluateRequest given;  // The cluster, the options and the layout.
};

// One step for each run: the median of its steady readings.
absl::StatusOr<v1::Measurements> StepsOfRuns(const std::vector<LoggedRun>& runs,
                                             const LoggedJob& job);

}  // namespace shardwright
