#include "formats/import/measurements/lines.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace shardwright {

std::vector<Words> WordsByLine(std::string_view text) {
  std::vector<Words> lines;
  for (const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    std::string plain;
    bool escaped = false;
    for (const char c : line) {
      escaped |= c == '\x1b';
      if (!escaped) plain += absl::ascii_tolower(c);
      escaped &= !absl::ascii_isalpha(c);
    }
    Words words = absl::StrSplit(plain, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (!words.empty()) lines.push_back(std::move(words));
  }
  return lines;
}

std::string_view Unprefixed(std::string_view word) { return word.substr(word.rfind(':') + 1); }

}  // namespace shardwright
