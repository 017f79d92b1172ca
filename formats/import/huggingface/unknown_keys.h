// A config.json may hold any key, and an absent one has a default. So a misspelt key would give
// another model with no sign of it. A key that nothing reads is an error if it may stand for one
// that is absent, or if it changes the computation in other model types. Any other is harmless.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace shardwright::huggingface {

struct KeysRead {
  std::set<std::string> keywords;
  std::map<std::string, std::string> fallbacks;  // By absent key, as a message shows them.
};

struct GivenKey {
  std::string_view name;
  std::string value;  // As a message shows it.
  bool is_number;
  bool is_set;  // It is true, a number other than 0, or not empty.
};

absl::Status CheckUnknownKeys(const std::vector<GivenKey>& given, const KeysRead& read);

// Whether `names`, which spaces separate, has this one in any letter case.
bool Lists(std::string_view names, std::string_view name);

// Whether every saved config of a type that reads this key has it.
bool IsMainSize(std::string_view key);

}  // namespace shardwright::huggingface
