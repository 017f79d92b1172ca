// A model of transformers, as the arguments with which Megatron builds the same one.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/strings/str_format.h"
#include "formats/export/trainer_job.h"

namespace shardwright {

// Lines such as `--num-layers 32`.
struct MegatronFlags {
  template <typename... Values>
  void Add(std::string_view name, const Values&... values) {
    lines.push_back({absl::StrCat("--", name), Text(values)...});
  }
  void AddList(std::string_view name, const std::vector<std::string>& values) {
    Add(name);
    lines.back().insert(lines.back().end(), values.begin(), values.end());
  }
  void Append(const MegatronFlags& more) {
    lines.insert(lines.end(), more.lines.begin(), more.lines.end());
  }

  template <typename Value>
  static std::string Text(const Value& value) {
    if constexpr (std::is_floating_point_v<Value>) {
      return absl::StrFormat("%.12g", value);
    } else {
      return absl::StrCat(value);
    }
  }

  std::vector<Words> lines;
};

struct MegatronModel {
  MegatronFlags architecture;
  // How it starts and how its experts are balanced, which a user's own script may state otherwise.
  MegatronFlags training;
  int64_t vocabulary = 0;
  int64_t layers = 0;  // Without those of multi-token prediction.
  // Of a hybrid, with a letter for each layer: its own, and those of one depth of prediction.
  std::string pattern, prediction_pattern;
  bool windows = false, dropout = false;
  std::vector<std::string> warnings;
};

// UNIMPLEMENTED names a feature of the model that Megatron's arguments cannot state.
absl::StatusOr<MegatronModel> ToMegatronModel(const TrainerJob& job);

}  // namespace shardwright
