#include "formats/import/trainers/settings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "re2/re2.h"

namespace shardwright::trainers {
namespace {

class HjsonReader {
 public:
  explicit HjsonReader(std::string_view text) : whole_(text), text_(text) {}

  absl::StatusOr<Settings> Read() && {
    SW_RETURN_IF_ERROR(Members("", Take("{") ? "}" : "", 0));
    if (Take("") && !text_.empty()) return Error("text follows the last brace");
    return std::move(settings_);
  }

 private:
  bool Take(std::string_view token) {
    static const RE2 kIdle(R"((?s)(?:[\s,]+|#[^\n]*|//[^\n]*|/\*.*?\*/)*)", RE2::Latin1);
    RE2::Consume(&text_, kIdle);
    return absl::ConsumePrefix(&text_, token);
  }

  absl::Status Error(std::string_view cause) const {
    const std::string_view before = whole_.substr(0, whole_.size() - text_.size());
    return BadInput("invalid JSON, at line ", 1 + std::ranges::count(before, '\n'), ": ",
                    text_.empty() ? "it seems to be cut off" : cause);
  }

  // `bare` is its pattern where it has no quotation marks.
  bool Text(const RE2& bare, std::string& text) {
    static const RE2 kDoubly(R"re("((?:[^"\\\n]|\\.)*)")re", RE2::Latin1);
    static const RE2 kSingly(R"('((?:[^'\\\n]|\\.)*)')", RE2::Latin1);
    return Take("") && (RE2::Consume(&text_, kDoubly, &text) ||
                        RE2::Consume(&text_, kSingly, &text) || RE2::Consume(&text_, bare, &text));
  }

  absl::Status Members(const std::string& prefix, std::string_view end, int depth) {
    static const RE2 kKey(R"(([\w.-]+))");
    std::map<std::string, bool> seen;
    while (end.empty() ? Take("") && !text_.empty() : !Take(end)) {
      std::string key;
      if (!Text(kKey, key) || !Take(":")) return Error("a key and a colon should come here");
      if (!seen.emplace(key, true).second) {
        return Error("the key " + Quote(key) + " is given twice");
      }
      SW_RETURN_IF_ERROR(Value(prefix + key, depth + 1));
    }
    return absl::OkStatus();
  }

  absl::Status Value(const std::string& name, int depth) {
    constexpr size_t kLongestName = 1000;
    static const RE2 kBare(R"(([^\s,:"'{}\[\]#][^\s,"{}\[\]#/]*(?:/[^\s,"{}\[\]#/*]+)*))",
                           RE2::Latin1);
    if (depth > kMaxNesting || name.size() > kLongestName) return Error("it is nested too far");
    if (Take("{")) return Members(name + ".", "}", depth);
    if (Take("[")) {
      while (!Take("]")) SW_RETURN_IF_ERROR(Value(name, depth + 1));
      return absl::OkStatus();
    }
    std::string text;
    if (!Text(kBare, text)) return Error("a value should come here");
    if (text == "null") return absl::OkStatus();
    Setting& setting = settings_[Keyword(name)];
    setting.name = name;
    setting.values.emplace_back(absl::StripAsciiWhitespace(text));
    return absl::OkStatus();
  }

  const std::string_view whole_;
  std::string_view text_;
  Settings settings_;
};

}  // namespace

const Setting* Settings::Find(std::string_view names) const {
  for (const std::string_view name : absl::StrSplit(names, '|')) {
    if (const auto found = find(Keyword(name)); found != end()) return &found->second;
  }
  return nullptr;
}

std::string Settings::Value(std::string_view names) const {
  const Setting* setting = Find(names);
  return setting == nullptr || setting->values.empty() ? "" : setting->values[0];
}

bool Settings::HasGroup(std::string_view name) const {
  const std::string prefix = Keyword(name) + ".";
  const auto next = lower_bound(prefix);
  return next != end() && next->first.starts_with(prefix);
}

absl::StatusOr<Settings> ParseHjson(std::string_view text) { return HjsonReader(text).Read(); }

}  // namespace shardwright::trainers
