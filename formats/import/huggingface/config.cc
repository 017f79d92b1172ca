#include "formats/import/huggingface/config.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright::huggingface {
namespace {

using Json = google::protobuf::Value;

std::optional<double> NumberIn(const Json& value) {
  double number = value.number_value();
  const bool read = value.has_number_value() ||
                    (absl::SimpleAtod(value.string_value(), &number) && std::isfinite(number));
  return read ? std::optional(number) : std::nullopt;
}

std::string Show(const Json& value) {
  if (const std::optional<double> number = NumberIn(value)) return absl::StrCat(*number);
  // That is how transformers saves NaN and the infinities.
  if (value.struct_value().fields().contains("__float__")) return "not a finite number";
  if (value.has_string_value()) return Quote(value.string_value());
  if (value.has_bool_value()) return value.bool_value() ? "true" : "false";
  return value.has_null_value() ? "null" : "a list or an object";
}

// It is true, a number other than 0, or not empty.
bool IsSet(const Json& value) {
  return value.bool_value() || value.number_value() != 0 || !value.string_value().empty() ||
         value.list_value().values_size() + value.struct_value().fields_size() > 0;
}

// As in a file that wraps its sizes in `text_config`.
absl::Status CheckNoneNested(std::string_view key, const Json& value, const KeysRead& read) {
  for (const auto& [absent, fallback] : read.fallbacks) {
    if (!IsMainSize(absent) || !value.struct_value().fields().contains(absent)) continue;
    return BadInput(absent, " is inside ", Quote(key), ", where this model type does not read it, ",
                    "and would be ", fallback, "; move it to the top level");
  }
  return absl::OkStatus();
}

}  // namespace

const std::string* Config::Spelling(std::string_view key) const {
  if (const auto exact = fields_.fields().find(key); exact != fields_.fields().end()) {
    return &exact->first;
  }
  for (const auto& [name, value] : fields_.fields()) {
    if (Keyword(name) == Keyword(key)) return &name;
  }
  return nullptr;
}

const Json* Config::Find(std::string_view key) const {
  const std::string* name = Spelling(key);
  return name == nullptr ? nullptr : &fields_.fields().at(*name);
}

bool Config::Has(std::string_view key) const {
  const Json* value = Find(key);
  return value != nullptr && !value->has_null_value();
}

Config& Config::Section(std::string_view key, std::string_view types) {
  const Json* value = Read(key, "empty");
  if (Has(key) && !value->has_struct_value()) Reject(key, "an object");
  Config& section =
      sections_.emplace_back((value == nullptr ? Json::default_instance() : *value).struct_value());
  section.name_ = key;
  const std::string type = section.Has("model_type") ? section.Text("model_type", "") : "";
  if (!type.empty() && !Lists(types, type)) {
    status_.Update(
        NotBuiltIn(key, " has the model_type ", Quote(type), ", which is not built in ", "there"));
  }
  return section;
}

void Config::Ignore(std::string_view keys) {
  for (const std::string_view key : absl::StrSplit(keys, ' ')) read_.keywords.insert(Keyword(key));
}

const Json* Config::Read(std::string_view key, std::string fallback) {
  const Json* value = Find(key);
  read_.keywords.insert(Keyword(key));
  names_read_.emplace(key);
  if (value == nullptr) read_.fallbacks.emplace(key, std::move(fallback));
  return value;
}

void Config::Reject(std::string_view key, std::string_view needs) {
  status_.Update(BadInput(key, " is ", Show(*Find(key)), ", but needs ", needs));
}

std::string_view Config::Either(std::string_view key, std::string_view alias) {
  const Json* own = Find(key);
  const Json* other = Find(alias);
  read_.keywords.insert(Keyword(alias));
  if (own != nullptr && other != nullptr && NumberIn(*own) != NumberIn(*other)) {
    status_.Update(BadInput(key, " is ", Show(*own), " and ", alias, " is ", Show(*other),
                            ", but they are one key; keep one"));
  }
  return own == nullptr && other != nullptr ? alias : key;
}

int64_t Config::Whole(std::string_view key, const Json& value, int64_t least) {
  const double number = NumberIn(value).value_or(-1);
  if (number >= static_cast<double>(least) && number <= 0x1p31 && number == std::floor(number)) {
    return static_cast<int64_t>(number);
  }
  Reject(key, absl::StrCat("a whole number from ", least, " to 2^31"));
  return 1;
}

int64_t Config::Size(std::string_view key, int64_t fallback, std::optional<int64_t> if_null) {
  const Json* value = Read(key, absl::StrCat(fallback));
  if (value == nullptr) return fallback;
  return value->has_null_value() && if_null ? *if_null : Whole(key, *value, 1);
}

std::array<int64_t, 2> Config::Pair(std::string_view key, int64_t fallback) {
  const Json* value = Read(key, absl::StrCat(fallback));
  if (value == nullptr) return {fallback, fallback};
  const auto& list = value->list_value().values();
  if (list.size() != 2) return {Whole(key, *value, 1), Whole(key, *value, 1)};
  return {Whole(key, list[0], 1), Whole(key, list[1], 1)};
}

int64_t Config::Count(std::string_view key, int64_t fallback) {
  const Json* value = Read(key, absl::StrCat(fallback));
  if (value == nullptr) return fallback;
  return value->has_null_value() ? 0 : Whole(key, *value, 0);
}

double Config::Share(std::string_view key, double fallback) {
  const Json* value = Read(key, absl::StrCat(fallback));
  if (value == nullptr) return fallback;
  const double number = value->has_null_value() ? 0 : NumberIn(*value).value_or(-1);
  if (number >= 0 && number <= 1) return number;
  Reject(key, "a number from 0 to 1");
  return fallback;
}

double Config::Number(std::string_view key, double fallback) {
  const Json* value = Read(key, absl::StrCat(fallback));
  if (value == nullptr) return fallback;
  const double number = value->has_null_value() ? 0 : NumberIn(*value).value_or(-1);
  if (number >= 0) return number;
  Reject(key, "a number that is not negative");
  return fallback;
}

bool Config::Flag(std::string_view key, bool fallback) {
  const Json* value = Read(key, fallback ? "true" : "false");
  if (value == nullptr) return fallback;
  if (value->has_number_value()) return value->number_value() != 0;
  bool flag = value->bool_value();
  if (!value->has_bool_value() && !value->has_null_value() &&
      !absl::SimpleAtob(value->string_value(), &flag)) {
    Reject(key, "true or false");
  }
  return flag;
}

std::string Config::Text(std::string_view key, std::string_view fallback) {
  const Json* value = Read(key, Quote(fallback));
  if (value != nullptr && !value->has_string_value()) Reject(key, "text");
  return std::string(value != nullptr && value->has_string_value()
                         ? absl::StripAsciiWhitespace(value->string_value())
                         : fallback);
}

std::vector<double> Config::Numbers(std::string_view key, std::vector<double> if_absent_or_null) {
  const Json* value = Read(key, "empty");
  if (value == nullptr || value->has_null_value()) return if_absent_or_null;
  std::vector<double> numbers;
  bool valid = value->has_list_value();
  for (const Json& item : value->list_value().values()) {
    const std::optional<double> number = NumberIn(item);
    valid &= number.has_value();
    numbers.push_back(number.value_or(0));
  }
  if (!valid) Reject(key, "a list of numbers");
  return numbers;
}

std::vector<std::string> Config::Texts(std::string_view key) {
  const Json* value = Read(key, "empty");
  if (value == nullptr || value->has_null_value()) return {};
  std::vector<std::string> texts;
  bool valid = value->has_list_value();
  for (const Json& item : value->list_value().values()) {
    valid &= item.has_string_value();
    texts.push_back(item.string_value());
  }
  if (!valid) Reject(key, "a list of texts");
  return texts;
}

void Config::NeedMultiple(std::string_view key, int64_t size, std::string_view of, int64_t unit) {
  if (size % unit == 0) return;
  Fail(BadInput(key, " is ", size, ", but must be a multiple of ", of, ", which is ", unit));
}

absl::Status Config::Finish() {
  SW_RETURN_IF_ERROR(status_);
  for (Config& section : sections_) {
    SW_RETURN_IF_ERROR(At(section.name_, section.Finish()));
    warnings_.insert(warnings_.end(), section.warnings_.begin(), section.warnings_.end());
    if (section.name_ != "text_config") continue;
    // Many files repeat the text's keys at the top.
    SW_RETURN_IF_ERROR(CheckNoneOutside(section));
    read_.keywords.insert(section.read_.keywords.begin(), section.read_.keywords.end());
  }
  SW_RETURN_IF_ERROR(CheckKeys());
  return failure_;
}

google::protobuf::Struct Config::Resolved() const {
  google::protobuf::Struct resolved = fields_;
  auto& fields = *resolved.mutable_fields();
  for (const std::string& key : names_read_) {
    if (const std::string* given = Spelling(key)) {
      fields.erase(*given);
      fields[key] = fields_.fields().at(*given);
    }
  }
  for (const auto& [key, fallback] : read_.fallbacks) {
    // A window or a latent size of 0 stands for none, which transformers spells otherwise.
    if (fallback == "0" && (key.ends_with("_window") || key.ends_with("_size"))) {
      fields[key].set_null_value({});
    } else if (fallback != "empty") {
      fields[key].set_string_value(absl::StripSuffix(absl::StripPrefix(fallback, "'"), "'"));
    }
  }
  for (const Config& section : sections_) {
    *fields[section.name_].mutable_struct_value() = section.Resolved();
  }
  return resolved;
}

absl::Status Config::CheckNoneOutside(const Config& section) const {
  for (const auto& [absent, fallback] : section.read_.fallbacks) {
    if (!IsMainSize(absent) || !Has(absent) || Show(*Find(absent)) == fallback) continue;
    return BadInput(absent, " is at the top level, where this model type does not read it, and ",
                    "would be ", fallback, "; move it into ", Quote(section.name_));
  }
  return absl::OkStatus();
}

absl::Status Config::CheckKeys() const {
  std::map<std::string_view, const Json*> sorted;
  for (const auto& [key, value] : fields_.fields()) sorted.emplace(key, &value);
  std::vector<GivenKey> given;
  given.reserve(sorted.size());
  std::map<std::string, std::string_view> spellings;  // By keyword.
  for (const auto& [key, value] : sorted) {
    const auto [first, is_new] = spellings.emplace(Keyword(key), key);
    if (!is_new && read_.keywords.contains(first->first) &&
        (!NumberIn(*value) || NumberIn(*value) != NumberIn(*sorted.at(first->second)))) {
      return BadInput(Quote(first->second), " and ", Quote(key), " are one key; keep one");
    }
    if (!read_.keywords.contains(first->first)) {
      SW_RETURN_IF_ERROR(CheckNoneNested(key, *value, read_));
    }
    given.push_back({key, Show(*value), NumberIn(*value).has_value(), IsSet(*value)});
  }
  return CheckUnknownKeys(given, read_);
}

}  // namespace shardwright::huggingface
