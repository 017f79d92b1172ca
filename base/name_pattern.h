// Which parameters and operators a user means by a name or a glob.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

class NamePattern {
 public:
  // One of `names`, such as "w[0]", means only itself. That none of them is meant is an error,
  // which starts with `place` and calls them `kind`. A name that PEFT has changed also answers to
  // the one that it had before.
  static absl::StatusOr<NamePattern> Among(const std::vector<std::string>& names, std::string text,
                                           const std::string& place,
                                           std::string_view kind = "parameter or operator");

  bool operator()(const std::string& name) const;

 private:
  std::string text_;
  enum Match : uint8_t { kGlob, kName, kBaseName } match_ = kGlob;
};

}  // namespace shardwright
