// A config.json may hold any key, and an absent one has a default. So a misspelt key would give
// another model with no sign of it. A key that nothing reads is an error if it may stand for one
// that is absent, and is otherwise harmless.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace shardwright {

struct KeysRead {
  std::set<std::string> keywords;
  std::map<std::string, std::string> fallbacks;  // By absent key, as a message shows them.
};

struct GivenKey {
  std::string_view name;
  std::string value;  // As a message shows it.
  bool is_number;
};

absl::Status CheckUnknownKeys(const std::vector<GivenKey>& given, const KeysRead& read);

// Whether every saved config of a type that reads this key has it.
bool IsMainSize(std::string_view key);

}  // namespace shardwright
