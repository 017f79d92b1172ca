#include "base/name_pattern.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/peft_names.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<NamePattern> NamePattern::Among(const std::vector<std::string>& names,
                                               std::string text, const std::string& place,
                                               std::string_view kind) {
  NamePattern pattern;
  std::vector<std::string> base_names(names.size());
  std::ranges::transform(names, base_names.begin(), BaseName);
  if (std::ranges::count(base_names, text) > 0) pattern.match_ = kBaseName;
  if (std::ranges::count(names, text) > 0) pattern.match_ = kName;
  pattern.text_ = std::move(text);
  if (std::ranges::any_of(names, std::cref(pattern))) return pattern;
  return BadInput(place, " matches no ", kind,
                  names.empty() ? "" : "; their names are like " + QuoteList(base_names, 3),
                  Suggestion(pattern.text_, base_names));
}

bool NamePattern::operator()(const std::string& name) const {
  const auto matches = [&](const std::string& own) {
    return match_ == kGlob ? fnmatch(text_.c_str(), own.c_str(), FNM_NOESCAPE) == 0 : text_ == own;
  };
  return matches(name) || (match_ != kName && matches(BaseName(name)));
}

}  // namespace shardwright
