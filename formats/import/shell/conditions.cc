// Arithmetic and tests.
#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "formats/import/shell/interpreter.h"
#include "re2/re2.h"

namespace shardwright::shell {
namespace {

// With how tightly each binds. A sign comes before those that it starts with.
constexpr std::array<std::pair<std::string_view, int>, 16> kSigns = {{{"||", 1},
                                                                      {"&&", 2},
                                                                      {"==", 3},
                                                                      {"!=", 3},
                                                                      {"<<", 5},
                                                                      {">>", 5},
                                                                      {"<=", 4},
                                                                      {">=", 4},
                                                                      {"<", 4},
                                                                      {">", 4},
                                                                      {"+", 6},
                                                                      {"-", 6},
                                                                      {"**", 8},
                                                                      {"*", 7},
                                                                      {"/", 7},
                                                                      {"%", 7}}};

std::optional<int64_t> Apply(int64_t a, std::string_view sign, int64_t b) {
  constexpr int64_t kBits = 60;
  if (sign == "+") return SaturatingSum(a, b);
  if (sign == "-") return SaturatingSum(a, -b);
  if (sign == "*") return SaturatingProduct(a, b);
  if (sign == "/" || sign == "%") {
    return b == 0 ? std::nullopt : std::optional(sign == "/" ? a / b : a % b);
  }
  if (sign == "**" || sign == "<<" || sign == ">>") {
    if (b < 0 || b > kBits) return std::nullopt;
    int64_t power = 1;
    for (int64_t i = 0; i < b; ++i) power = SaturatingProduct(power, sign == "**" ? a : 2);
    return sign == "**" ? power : sign == "<<" ? SaturatingProduct(a, power) : a >> b;
  }
  if (sign == "||") return a != 0 || b != 0;
  if (sign == "&&") return a != 0 && b != 0;
  if (sign == "!=") return a != b;
  return a == b ? sign.ends_with('=') : sign.starts_with(a < b ? '<' : '>');
}

}  // namespace

// A value is a number's digits, or a mark.
class Arithmetic {
 public:
  Arithmetic(Interpreter& shell, std::string_view text, int line)
      : shell_(shell), text_(text), line_(line) {}

  std::string Whole() {
    const std::string value = Expression();
    return absl::StripAsciiWhitespace(text_).empty() || HasMark(value) ? value : Unclear();
  }

 private:
  bool Take(std::string_view token) {
    text_ = absl::StripLeadingAsciiWhitespace(text_);
    return absl::ConsumePrefix(&text_, token);
  }

  std::string Unclear() {
    return shell_.Mark({.line = line_, .cause = "arithmetic that gives no whole number"});
  }

  std::string Combine(const std::string& left, std::string_view sign, const std::string& right) {
    if (HasMark(left) || HasMark(right)) return HasMark(left) ? left : right;
    int64_t a = 0;
    int64_t b = 0;
    if (!absl::SimpleAtoi(left, &a) || !absl::SimpleAtoi(right, &b)) return Unclear();
    const std::optional<int64_t> result = Apply(Saturate(a), sign, Saturate(b));
    return result ? absl::StrCat(*result) : Unclear();
  }

  template <typename Read>
  std::string Nested(const Read& read) {
    if (++shell_.depth_ > kMaxNesting) shell_.Spend(Interpreter::kMostWork);
    const std::string value = shell_.Spend(0) ? read() : Unclear();
    --shell_.depth_;
    return value;
  }

  std::string Expression() {
    return Nested([&] {
      std::string condition = Binary(1);
      if (!Take("?")) return condition;
      const std::string yes = Expression();
      const std::string no = Take(":") ? Expression() : Unclear();
      return HasMark(condition) ? condition : condition != "0" ? yes : no;
    });
  }

  std::string Binary(int least) {
    std::string left = Nested([&] { return Operand(); });
    while (Take("")) {
      const auto sign = std::ranges::find_if(
          kSigns, [&](const auto& each) { return text_.starts_with(each.first); });
      if (sign == kSigns.end() || sign->second < least) break;
      Take(sign->first);
      left = Combine(left, sign->first, Binary(sign->second + 1));
    }
    return left;
  }

  std::string Operand() {
    static const RE2 kNumber(R"((?:10#)?(\d+)\b)");
    static const RE2 kName(R"(([A-Za-z_]\w*))");
    static const RE2 kAssignment(R"(\s*([-+*/%]?)=)");
    const auto next = [&] { return Nested([&] { return Operand(); }); };
    if (Take("(")) {
      const std::string value = Expression();
      return Take(")") || HasMark(value) ? value : Unclear();
    }
    std::string word;
    for (const std::string_view step : {"++", "--"}) {
      if (std::string_view rest = text_;
          absl::ConsumePrefix(&rest, step) && RE2::Consume(&rest, kName, &word)) {
        text_ = rest;
        return Store(word, Combine(ValueOf(word), step.substr(1), "1"));
      }
    }
    if (Take("-")) return Combine("0", "-", next());
    if (Take("+")) return next();
    if (Take("!")) return Combine("0", "==", next());
    if (const auto [start, size] = FindMark(text_); start == 0 && size > 0) {
      word = text_.substr(0, size);
      text_.remove_prefix(size);
      return word;
    }
    if (RE2::Consume(&text_, kNumber, &word)) return Combine(word, "+", "0");
    if (!RE2::Consume(&text_, kName, &word)) return Unclear();
    const std::string value = ValueOf(word);
    if (Take("++") || Take("--")) {
      Store(word, Combine(value, std::string_view(text_.data() - 1, 1), "1"));
    } else if (std::string sign;
               !text_.starts_with("==") && RE2::Consume(&text_, kAssignment, &sign)) {
      return Store(word, sign.empty() ? Expression() : Combine(value, sign, Expression()));
    }
    return value;
  }

  std::string ValueOf(const std::string& name) {
    const Interpreter::Fields* items = shell_.Find(name);
    if (items == nullptr) return shell_.Unset(name, line_);
    const std::string text = absl::StrJoin(*items, " ");
    return text.empty() ? "0" : Arithmetic(shell_, text, line_).Whole();
  }

  std::string Store(const std::string& name, const std::string& value) {
    shell_.Set(name, {value});
    return value;
  }

  Interpreter& shell_;
  std::string_view text_;
  const int line_;
};

std::string Interpreter::Calculate(std::string_view expression, int line) {
  std::string text(expression);
  std::erase(text, '"');
  return Arithmetic(*this, text, line).Whole();
}

Interpreter::Truth Interpreter::UnknownBy(std::string_view text) const {
  const Unknown* unknown = script_.UnknownIn(text);
  return {.unset = unknown != nullptr ? unknown->variable : ""};
}

Interpreter::Truth Interpreter::Compare(const std::string& left, std::string_view sign,
                                        const std::string& right, bool globs) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kOfNumbers = {
      {{"-eq", "=="}, {"-ne", "!="}, {"-lt", "<"}, {"-le", "<="}, {"-gt", ">"}, {"-ge", ">="}}};
  if (globs && right == "*") return {sign != "!="};
  if (HasMark(left + right)) return right.empty() ? UnknownBy(left) : Truth();
  if (sign == "=" || sign == "==" || sign == "!=") {
    const bool same = left == right || (globs && fnmatch(right.c_str(), left.c_str(), 0) == 0);
    return {same == (sign != "!=")};
  }
  for (const auto& [name, own] : kOfNumbers) {
    if (name != sign) continue;
    const std::string result = Calculate(absl::StrCat("(", left, ")", own, "(", right, ")"), line_);
    if (!HasMark(result)) return {result != "0"};
  }
  return {};
}

Interpreter::Truth Interpreter::Test(absl::Span<const std::string> words, bool globs) {
  if (words.size() > kMaxNesting) return {};
  for (const bool any : {true, false}) {
    int open = 0;
    for (size_t i = 0; i + 1 < words.size(); ++i) {
      open += static_cast<int>(words[i] == "(") - static_cast<int>(words[i] == ")");
      const bool joins = words[i] == (any ? "||" : "&&") || words[i] == (any ? "-o" : "-a");
      if (!joins || open != 0 || i == 0) continue;
      const Truth first = Test(words.first(i), globs);
      const Truth second = Test(words.subspan(i + 1), globs);
      if (first.value == any || second.value == any) return {any};
      return first.value && second.value ? Truth{!any} : Truth();
    }
  }
  if (words.empty()) return {false};
  if (words.size() > 2 && words.front() == "(" && words.back() == ")") {
    return Test(words.subspan(1, words.size() - 2), globs);
  }
  if (words.size() > 1 && words[0] == "!") {
    Truth result = Test(words.subspan(1), globs);
    if (result.value) result.value = !*result.value;
    return result;
  }
  if (words.size() == 3) return Compare(words[0], words[1], words[2], globs);
  if (words.size() == 1) return words[0] == "-z" ? Truth{true} : Compare(words[0], "!=", "", false);
  if (words.size() != 2) return {};
  if (words[0] == "-v") return Find(words[1]) != nullptr ? Truth{true} : Truth{.unset = words[1]};
  if (words[0] != "-z" && words[0] != "-n") return {};
  return Compare(words[1], words[0] == "-z" ? "==" : "!=", "", false);
}

}  // namespace shardwright::shell
