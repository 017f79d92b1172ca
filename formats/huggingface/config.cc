#include "formats/huggingface/config.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

using google::protobuf::Value;

std::string Show(const Value& value) {
  if (value.has_number_value()) return absl::StrCat(value.number_value());
  if (value.has_string_value()) return Quote(value.string_value());
  if (value.has_bool_value()) return value.bool_value() ? "true" : "false";
  return value.has_null_value() ? "null" : "a list or an object";
}

}  // namespace

const Value* Config::Find(std::string_view key) const {
  if (const auto exact = fields_.fields().find(key); exact != fields_.fields().end()) {
    return &exact->second;
  }
  for (const auto& [name, value] : fields_.fields()) {
    if (Keyword(name) == Keyword(key)) return &value;
  }
  return nullptr;
}

void Config::Reject(std::string_view key, std::string_view needs) {
  status_.Update(BadInput(key, " is ", Show(*Find(key)), ", but needs ", needs));
}

double Config::Number(std::string_view key, double fallback) {
  const Value* value = Find(key);
  if (value == nullptr) return fallback;
  double number = value->number_value();
  if (value->has_number_value() ||
      (absl::SimpleAtod(value->string_value(), &number) && std::isfinite(number))) {
    return number;
  }
  Reject(key, "a number");
  return fallback;
}

std::vector<double> Config::Numbers(std::string_view key) {
  const Value* value = Find(key);
  if (value == nullptr || value->has_null_value()) return {};
  std::vector<double> numbers;
  bool valid = value->has_list_value();
  for (const Value& item : value->list_value().values()) {
    double& number = numbers.emplace_back(item.number_value());
    valid &= item.has_number_value() || absl::SimpleAtod(item.string_value(), &number);
  }
  if (!valid) Reject(key, "a list of numbers");
  return numbers;
}

int64_t Config::Size(std::string_view key, int64_t fallback, std::optional<int64_t> if_null) {
  const Value* value = Find(key);
  if (value == nullptr) return fallback;
  if (value->has_null_value() && if_null) return *if_null;
  const double number = Number(key, 1);
  if (number >= 1 && number <= 0x1p31 && number == std::floor(number)) {
    return static_cast<int64_t>(number);
  }
  Reject(key, "a whole number from 1 to 2^31");
  return 1;
}

bool Config::Flag(std::string_view key, bool fallback) {
  const Value* value = Find(key);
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
  const Value* value = Find(key);
  if (value != nullptr && !value->has_string_value()) Reject(key, "text");
  return std::string(value != nullptr && value->has_string_value() ? value->string_value()
                                                                   : fallback);
}

}  // namespace shardwright
