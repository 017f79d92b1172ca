// What a trainer is told, whether by flags, JSON or YAML: values by name.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/text.h"

namespace shardwright::trainers {

struct Setting {
  std::string name;                 // As it was written, such as "--seq-length" or "bf16.enabled".
  std::vector<std::string> values;  // A switch has none.
  // If it is known only when a script runs: what it depends on, and where.
  std::string unknown;
  int line = 0;
};

// By the Keyword() of the name. Keys within keys are joined by '.'.
struct Settings : std::map<std::string, Setting> {
  void Set(const std::string& name, std::vector<std::string> values) {
    (*this)[Keyword(name)] = {name, std::move(values)};
  }
  // `names` are alternatives, joined by '|'. The first that is present counts.
  const Setting* Find(std::string_view names) const;
  std::string Value(std::string_view names) const;  // Its first, or nothing.
  bool HasGroup(std::string_view name) const;
};

// JSON as DeepSpeed loads it, which is Hjson: with comments, and with commas and quotation marks
// left out. Nulls are absent. Errors quote nothing but keys.
absl::StatusOr<Settings> ParseHjson(std::string_view text);

absl::StatusOr<Settings> ParseYaml(const std::string& text);

// The command of each container in a Kubernetes manifest, after its environment, as a shell script.
absl::StatusOr<std::string> ScriptOfManifest(const std::string& text);

}  // namespace shardwright::trainers
