// Which parameters and operators a user means by a name or a glob.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

class NamePattern {
 public:
  // One of `names`, such as "w[0]", means only itself. That none of them is meant is an error,
  // which starts with `place`.
  static absl::StatusOr<NamePattern> Among(const std::vector<std::string>& names, std::string text,
                                           const std::string& place);

  bool operator()(const std::string& name) const;

 private:
  std::string text_;
  bool exact_ = false;
};

}  // namespace shardwright
