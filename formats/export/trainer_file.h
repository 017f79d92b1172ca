// What the files of torchtitan, DeepSpeed and Accelerate have in common.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "formats/export/trainer_job.h"

namespace shardwright {

// Keys and values in the order in which they are set. The keys of a section are set together.
class KeyedSettings {
 public:
  // `key` is "name" or "section.name". `value` is in the file's own syntax.
  void Set(std::string_view key, const absl::AlphaNum& value);
  void SetFlag(std::string_view key, bool value) { Set(key, value ? "true" : "false"); }

  std::string ToJson() const;
  std::string ToYaml() const;
  // "name=value," for each key of the section, on a line that starts with `indent`.
  std::string ToKeywords(std::string_view section, std::string_view indent) const;

 private:
  struct Entry {
    std::string section, name, value;
  };
  std::vector<Entry> entries_;
};

double TrainedElements(const v1::Plan& plan);

// The layers that recompute, from 0.
std::vector<int> RecomputedLayers(const TrainerJob& job);

// The trainer holds `bytes` more on a device than the prediction has, because of `cause`. That is
// bad input if the job then no longer fits, and else a warning.
absl::Status AddMemory(TrainerJob& job, double bytes, std::string_view cause,
                       std::string_view remedy);

// DeepSpeed and Accelerate run a script of the user's.

// What `write` makes of the plan's own layout. If it refuses that of a plan that was searched, then
// of the best baseline that it takes, with a warning that has both step times.
absl::StatusOr<v1::FrameworkSettings> WriteBestLayout(
    const v1::Plan& plan, const v1::LaunchOptions& options, const std::string& framework,
    absl::StatusOr<v1::FrameworkSettings> (*write)(TrainerJob job));

// Refuses what neither can do for a script.
absl::Status CheckScriptRuns(const TrainerJob& job);

// Warns of what the script must set, and gives it what it can as the arguments of transformers'
// Trainer. `file_recomputes` if the trainer's own file has every layer recomputed.
Launch ScriptLaunch(TrainerJob& job, bool file_recomputes);

}  // namespace shardwright
