#include "base/name_pattern.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<NamePattern> NamePattern::Among(const std::vector<std::string>& names,
                                               std::string text, const std::string& place) {
  NamePattern pattern;
  pattern.exact_ = std::ranges::count(names, text) > 0;
  pattern.text_ = std::move(text);
  if (std::ranges::any_of(names, std::cref(pattern))) return pattern;
  return BadInput(place, " matches no parameter or operator",
                  names.empty() ? "" : "; their names are like " + QuoteList(names, 3),
                  Suggestion(pattern.text_, names));
}

bool NamePattern::operator()(const std::string& name) const {
  return exact_ ? text_ == name : fnmatch(text_.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

}  // namespace shardwright
