// From a word as it is written to the arguments that it gives.
#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "formats/import/shell/interpreter.h"
#include "re2/re2.h"

namespace shardwright::shell {
namespace {

// As `${text#pattern}`, with `sign` one of #, ##, % and %%.
std::string Trimmed(const std::string& text, std::string_view sign, const std::string& pattern) {
  for (size_t i = 0; i <= text.size(); ++i) {
    const size_t size = sign.size() == 1 ? i : text.size() - i;
    const bool front = sign[0] == '#';
    const std::string end = text.substr(front ? 0 : text.size() - size, size);
    if (fnmatch(pattern.c_str(), end.c_str(), 0) == 0) {
      return text.substr(front ? size : 0, text.size() - size);
    }
  }
  return text;
}

std::string_view Inside(std::string_view part, size_t before, size_t after) {
  return part.size() < before + after ? "" : part.substr(before, part.size() - before - after);
}

}  // namespace

class Interpreter::Expansion {
 public:
  enum Context : uint8_t { kBare, kQuoted, kDocument };

  Expansion(Interpreter& shell, int line, bool splits)
      : shell_(shell), line_(line), splits_(splits) {}

  Fields Of(std::string_view text, Context context) && {
    if (++shell_.depth_ > kMaxNesting) shell_.Spend(kMostWork);
    Read(text, context);
    --shell_.depth_;
    return std::move(fields_);
  }

 private:
  void Read(std::string_view text, Context context) {
    // In a string of options, people comment a flag out as they would in an array.
    static const RE2 kCommentedFlag(R"([ \t]*#+[ \t]*--[^\n]*)", RE2::Latin1);
    while (!text.empty() && shell_.Spend(0)) {
      const char c = text[0];
      const bool special = absl::StrContains(context == kBare ? "\\$`'\"" : "\\$`", c);
      const bool quotes = context == kBare || !text.starts_with("$'");
      std::string_view part = text.substr(0, special && quotes ? EndOfPart(text, 0) : 1);
      if (part == "$") part = text.substr(0, 1 + NameLength(text.substr(1)));
      text.remove_prefix(part.size());
      const int line = line_;
      if (special) {
        ReadSpecial(part, context);
      } else if (context == kBare && absl::ascii_isspace(c)) {
        AddValue({std::string(part)}, false);  // In the default of a parameter.
      } else {
        Add(part);
      }
      line_ = line + static_cast<int>(std::ranges::count(part, '\n'));
      if (context == kQuoted && part.ends_with('\n')) RE2::Consume(&text, kCommentedFlag);
    }
  }

  static size_t NameLength(std::string_view text) {
    if (text.empty()) return 0;
    if (absl::StrContains("0123456789@*#?$!", text[0])) return 1;
    return std::ranges::find_if(text, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; }) -
           text.begin();
  }

  void ReadSpecial(std::string_view part, Context context) {
    const bool quoted = context != kBare;
    if (part.size() == 1) {
      Add(part);
    } else if (part[0] == '\\') {
      const std::string_view escaped = context == kQuoted ? "$`\\\"" : "$`\\";
      if (part[1] != '\n') {
        Add(!quoted || absl::StrContains(escaped, part[1]) ? part.substr(1) : part);
      }
    } else if (part[0] == '\'' || part.starts_with("$'")) {
      Add(Inside(part, part[0] == '$' ? 2 : 1, 1));
    } else if (part[0] == '"') {
      // "$@" of nothing is no argument.
      if (!absl::StrContains(part, '@')) Add("");
      Read(Inside(part, 1, 1), kQuoted);
    } else if (part.starts_with("$((") || part.starts_with("$[")) {
      const std::string sum(part[1] == '[' ? Inside(part, 2, 1) : part.substr(1));
      Add(shell_.Calculate(shell_.ExpandDocument({sum, line_}), line_));
    } else if (part[0] == '`' || part.starts_with("$(")) {
      AddValue({shell_.Substitute(Inside(part, part[0] == '`' ? 1 : 2, 1), line_)}, quoted);
    } else {
      const std::string_view inner = part[1] == '{' ? Inside(part, 2, 1) : part.substr(1);
      AddValue(shell_.Parameter(inner, line_, quoted || !splits_), quoted);
    }
  }

  void Add(std::string_view text) {
    shell_.Spend(text.size());
    if (!std::exchange(open_, true)) fields_.emplace_back();
    fields_.back() += text;
  }

  void AddValue(const Fields& items, bool quoted) {
    for (const std::string& item : items) {
      if (&item != items.data()) open_ = false;
      if (quoted || !splits_) {
        Add(item);
        continue;
      }
      for (std::string_view rest = item; !rest.empty();) {
        const size_t size = std::min(rest.find_first_of(" \t\n"), rest.size());
        if (size > 0) Add(rest.substr(0, size));
        if (size < rest.size()) open_ = false;
        rest.remove_prefix(std::min(size + 1, rest.size()));
      }
    }
  }

  Interpreter& shell_;
  int line_;
  const bool splits_;
  Fields fields_;
  bool open_ = false;  // The last field goes on.
};

Interpreter::Fields Interpreter::Expand(const Word& word, bool splits) {
  return Expansion(*this, word.line, splits).Of(word.text, Expansion::kBare);
}

std::string Interpreter::ExpandToText(const Word& word) {
  return absl::StrJoin(Expand(word, /*splits=*/false), " ");
}

std::string Interpreter::ExpandDocument(const Word& body) {
  return absl::StrJoin(Expansion(*this, body.line, false).Of(body.text, Expansion::kDocument), " ");
}

std::string Interpreter::Substitute(std::string_view commands, int line) {
  const int earlier = std::exchange(line_, calling_line_ > 0 ? calling_line_ : line);
  const std::string text = OutputOf([&] { InSubshell([&] { return ExecuteText(commands); }); });
  line_ = earlier;
  return std::string(absl::StripTrailingAsciiWhitespace(text));
}

std::optional<Interpreter::Fields> Interpreter::Lookup(const std::string& name,
                                                       std::string_view index, int line) {
  const bool all = name == "@" || name == "*" || index == "@" || index == "*";
  size_t position = 0;
  const bool argument = absl::SimpleAtoi(name, &position);
  const Fields* items = Find(argument || name == "*" || name == "#" ? kArguments : name);
  if (name == "#") return Fields{absl::StrCat(items != nullptr ? items->size() : 0)};
  if (all) return items != nullptr ? std::optional(*items) : std::nullopt;
  const Fields own = items != nullptr ? *items : Fields();
  if (argument) {
    --position;
  } else if (!index.empty()) {
    const std::string key = ExpandToText({std::string(index), line});
    if (HasMark(key)) return Fields{key};
    if (const Fields* element = Find(absl::StrCat(name, "[", key, "]"))) return *element;
    if (!absl::SimpleAtoi(Calculate(key, line), &position)) return std::nullopt;
  } else if (items != nullptr && own.empty()) {
    return Fields{""};
  }
  return position < own.size() ? std::optional(Fields{own[position]}) : std::nullopt;
}

Interpreter::Fields Interpreter::Parameter(std::string_view inner, int line, bool quoted) {
  static const RE2 kParts(
      R"(([#!]?)([A-Za-z_]\w*|\d+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|,,|\^\^|@Q)?)",
      RE2::Latin1);
  const auto unknown = [&] {
    return Fields{Mark({.line = line, .cause = "an expansion that is not understood"})};
  };
  std::string prefix, name, index, sign;
  if (!RE2::Consume(&inner, kParts, &prefix, &name, &index, &sign) ||
      (sign.empty() && !inner.empty())) {
    return unknown();
  }
  std::optional<Fields> value = Lookup(name, index, line);
  if (prefix == "!") {
    if (!value || value->size() != 1 || Find(value->front()) == nullptr) return unknown();
    value = *Find(value->front());
  }
  const Word operand{std::string(inner), line};
  const std::string text = value ? absl::StrJoin(*value, " ") : "";
  Spend(text.size());
  const bool absent = !value || (sign.starts_with(':') && text.empty());
  if (sign.ends_with('-') && absent) return Expand(operand, !quoted);
  if (sign.ends_with('=') && absent) {
    const Fields given = {ExpandToText(operand)};
    Set(name, given);
    return given;
  }
  if (sign.ends_with('+')) {
    if (absent) return {};
    const Fields given = Expand(operand, !quoted);
    return FindMark(text).second == text.size() && !text.empty() ? Either(given, {}, line) : given;
  }
  if (!value) return {Unset(name, line)};
  if (prefix == "#") {
    return {HasMark(text) ? text : absl::StrCat(index.empty() ? text.size() : value->size())};
  }
  if (sign.empty() || absl::StrContains("-=?Q", sign.back()) || HasMark(text)) {
    return name == "*" || index == "*" ? Fields{text} : *value;
  }
  if (sign == ",,") return {absl::AsciiStrToLower(text)};
  if (sign == "^^") return {absl::AsciiStrToUpper(text)};
  const std::string pattern = ExpandToText(operand);
  if (HasMark(pattern)) return {pattern};
  if (!Spend(text.size() * (text.size() + pattern.size()))) return {};
  if (sign[0] != '/') return {Trimmed(text, sign, pattern)};
  const size_t slash = std::min(pattern.find('/'), pattern.size());
  if (pattern.find_first_of("*?[") < slash || pattern.find_first_of("#%/") == 0) return unknown();
  const std::string replacement = pattern.substr(std::min(slash + 1, pattern.size()));
  const std::string sought = pattern.substr(0, slash);
  if (sign == "//") return {absl::StrReplaceAll(text, {{sought, replacement}})};
  const size_t at = text.find(sought);
  return {at == std::string::npos ? text : std::string(text).replace(at, slash, replacement)};
}

}  // namespace shardwright::shell
