#include "formats/import/huggingface/source.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "formats/import/huggingface/unknown_keys.h"

namespace shardwright::huggingface {
namespace {

// A key's text is kept if its name has one of these words.
constexpr std::string_view kChoosingWords =
    "act activation architectures dtype fn func function method mode norm pattern proj rank style "
    "type types";

bool IsPlainWord(std::string_view text) {
  return std::ranges::all_of(
      text, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_*+-.", c); });
}

std::optional<std::string> NumberJson(double number) {
  if (!std::isfinite(number)) return std::nullopt;
  if (std::abs(number) < 0x1p53 && number == std::floor(number)) {
    return absl::StrCat(static_cast<int64_t>(number));
  }
  std::array<char, 32> digits{};
  return std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

std::optional<std::string> ValueJson(std::string_view key, const google::protobuf::Value& value) {
  if (value.has_null_value()) return "null";
  if (value.has_bool_value()) return value.bool_value() ? "true" : "false";
  if (value.has_number_value()) return NumberJson(value.number_value());
  if (value.has_struct_value()) {
    const std::string object = PublicJson(value.struct_value());
    return object == "{}" ? std::nullopt : std::optional(object);
  }
  if (value.has_list_value()) {
    std::vector<std::string> items;
    for (const google::protobuf::Value& item : value.list_value().values()) {
      std::optional<std::string> json = ValueJson(key, item);
      if (!json) return std::nullopt;
      items.push_back(*std::move(json));
    }
    return absl::StrCat("[", absl::StrJoin(items, ","), "]");
  }
  const std::string_view text = absl::StripAsciiWhitespace(value.string_value());
  if (double number = 0; absl::SimpleAtod(text, &number)) return NumberJson(number);
  if (bool flag = false; absl::SimpleAtob(text, &flag)) return flag ? "true" : "false";
  const std::vector<std::string_view> words = absl::StrSplit(key, '_');
  const bool chooses = std::ranges::any_of(words, [](auto x) { return Lists(kChoosingWords, x); });
  if (!chooses || !IsPlainWord(text)) return std::nullopt;
  return absl::StrCat("\"", text, "\"");
}

}  // namespace

std::string PublicJson(const google::protobuf::Struct& config) {
  std::map<std::string, std::string> kept;
  for (const auto& [key, value] : config.fields()) {
    if (key.starts_with('_') || key == "label2id" || !IsPlainWord(key)) continue;
    if (key == "id2label") {
      kept["\"num_labels\""] = absl::StrCat(value.struct_value().fields_size());
    } else if (std::optional<std::string> json = ValueJson(key, value)) {
      kept.emplace(absl::StrCat("\"", key, "\""), *std::move(json));
    }
  }
  return absl::StrCat("{", absl::StrJoin(kept, ",", absl::PairFormatter(":")), "}");
}

}  // namespace shardwright::huggingface
