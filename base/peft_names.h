// How the PEFT library names the parameters of a model that it has given LoRA adapters.
#pragma once

#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace shardwright {

inline constexpr std::string_view kPeftPrefix = "base_model.model.";
inline constexpr std::string_view kBaseLayer = ".base_layer";  // What an adapter wraps.

// The adapter's two matrices: A leads down to the rank, and B up from it.
inline bool IsLoraA(std::string_view name) { return absl::StrContains(name, ".lora_A."); }
inline bool IsLoraB(std::string_view name) { return absl::StrContains(name, ".lora_B."); }
inline bool IsAdapter(std::string_view name) { return IsLoraA(name) || IsLoraB(name); }

// What the model called it before it had adapters.
inline std::string BaseName(std::string_view name) {
  return absl::StrReplaceAll(absl::StripPrefix(name, kPeftPrefix), {{kBaseLayer, ""}});
}

}  // namespace shardwright
