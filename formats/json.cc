#include "formats/json.h"

#include <google/protobuf/struct.pb.h>
#include <simdjson.h>

#include <algorithm>
#include <array>
#include <boost/property_tree/json_parser.hpp>
#include <cmath>
#include <sstream>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/file.h"

namespace shardwright {
namespace {

namespace pb = google::protobuf;
using simdjson::dom::element;
using Field = pb::FieldDescriptor;

// Errors are built from the inside out: each level puts its key or index in front of the path.
absl::Status Under(std::string_view step, const absl::Status& status) {
  return status.ok() ? status : BadInput(step, status.message());
}

absl::Status Expected(std::string_view what, element json) {
  return BadInput(": needs ", what, ", but is ", Quote(simdjson::minify(json)));
}

std::optional<double> Number(element json) {
  double number = 0;
  std::string_view text;
  const bool read = json.get(number) == simdjson::SUCCESS ||
                    (json.get(text) == simdjson::SUCCESS && absl::SimpleAtod(text, &number));
  return read ? std::optional(number) : std::nullopt;
}

std::optional<int64_t> WholeNumber(element json) {
  int64_t whole = 0;
  std::string_view text;
  if (json.get(whole) == simdjson::SUCCESS ||
      (json.get(text) == simdjson::SUCCESS && absl::SimpleAtoi(text, &whole))) {
    return whole;
  }
  const std::optional<double> number = Number(json);
  if (!number || *number != std::floor(*number) || std::abs(*number) >= 0x1p63) return std::nullopt;
  return static_cast<int64_t>(*number);
}

absl::Status ReadStruct(element json, pb::Struct& into);

absl::Status ReadValue(element json, pb::Value& into) {
  if (json.is_object()) return ReadStruct(json, *into.mutable_struct_value());
  if (json.is_array()) {
    pb::ListValue& list = *into.mutable_list_value();
    for (const element item : simdjson::dom::array(json)) {
      SW_RETURN_IF_ERROR(ReadValue(item, *list.add_values()));
    }
  } else if (json.is_string()) {
    into.set_string_value(std::string_view(json));
  } else if (json.is_bool()) {
    into.set_bool_value(static_cast<bool>(json));
  } else if (json.is_null()) {
    into.set_null_value(pb::NULL_VALUE);
  } else if (json.is_int64() && std::abs(static_cast<double>(json)) >= 0x1p53) {
    into.set_string_value(simdjson::minify(json));  // A double would round it.
  } else {
    into.set_number_value(static_cast<double>(json));
  }
  return absl::OkStatus();
}

absl::Status ReadStruct(element json, pb::Struct& into) {
  for (const auto [key, value] : simdjson::dom::object(json)) {
    if (into.fields().contains(key)) return BadInput(": the key ", Quote(key), " is given twice");
    SW_RETURN_IF_ERROR(ReadValue(value, (*into.mutable_fields())[key]));
  }
  return absl::OkStatus();
}

absl::Status ReadMessage(element json, pb::Message& message);

absl::StatusOr<const pb::EnumValueDescriptor*> ReadEnum(element json,
                                                        const pb::EnumDescriptor& type) {
  const std::string wanted = json.is_string() ? Keyword(std::string_view(json)) : "";
  std::vector<std::string> names;
  for (int i = 0; i < type.value_count(); ++i) {
    const pb::EnumValueDescriptor* value = type.value(i);
    const std::string name = Keyword(value->name());
    if (wanted == name || Keyword(type.name()) + wanted == name ||
        WholeNumber(json) == value->number()) {
      return value;
    }
    names.emplace_back(value->name());
  }
  return Expected("one of " + QuoteList(names), json);
}

absl::Status PutText(std::string text, pb::Message& message, const Field* field) {
  if (field->type() == Field::TYPE_BYTES && !absl::Base64Unescape(std::string(text), &text)) {
    return BadInput(": it is damaged, for it is not base64");
  }
  if (field->is_repeated()) {
    message.GetReflection()->AddString(&message, field, std::move(text));
  } else {
    message.GetReflection()->SetString(&message, field, std::move(text));
  }
  return absl::OkStatus();
}

// Sets a field, or adds to it if it is repeated.
absl::Status ReadOne(element json, pb::Message& message, const Field* field) {
  using R = pb::Reflection;
  const R* reflection = message.GetReflection();
  const auto put = [&](auto set, auto add, auto value) {
    (reflection->*(field->is_repeated() ? add : set))(&message, field, value);
    return absl::OkStatus();
  };
  const std::optional<int64_t> whole =
      field->cpp_type() <= Field::CPPTYPE_UINT64 ? WholeNumber(json) : std::nullopt;
  switch (field->cpp_type()) {
    case Field::CPPTYPE_MESSAGE:
      return ReadMessage(json, field->is_repeated() ? *reflection->AddMessage(&message, field)
                                                    : *reflection->MutableMessage(&message, field));
    case Field::CPPTYPE_STRING:
      if (!json.is_string()) return Expected("text", json);
      return PutText(std::string(std::string_view(json)), message, field);
    case Field::CPPTYPE_INT32:
      if (!whole || !std::in_range<int32_t>(*whole)) {
        return Expected("a whole number below 2^31", json);
      }
      return put(&R::SetInt32, &R::AddInt32, static_cast<int32_t>(*whole));
    case Field::CPPTYPE_INT64:
      if (!whole) return Expected("a whole number below 2^63", json);
      return put(&R::SetInt64, &R::AddInt64, *whole);
    case Field::CPPTYPE_UINT64:
      if (whole >= 0) return put(&R::SetUInt64, &R::AddUInt64, static_cast<uint64_t>(*whole));
      if (uint64_t large = 0;
          json.get(large) == simdjson::SUCCESS ||
          (json.is_string() && absl::SimpleAtoi(std::string_view(json), &large))) {
        return put(&R::SetUInt64, &R::AddUInt64, large);
      }
      return Expected("a whole number from 0 to below 2^64", json);
    case Field::CPPTYPE_DOUBLE:
      if (const std::optional<double> number = Number(json); number && !std::isnan(*number)) {
        return put(&R::SetDouble, &R::AddDouble, *number);
      }
      return Expected("a number", json);
    case Field::CPPTYPE_BOOL:
      if (bool truth = false;
          json.get(truth) == simdjson::SUCCESS ||
          (json.is_string() && absl::SimpleAtob(std::string_view(json), &truth))) {
        return put(&R::SetBool, &R::AddBool, truth);
      }
      return Expected("true or false", json);
    case Field::CPPTYPE_ENUM: {
      SW_ASSIGN_OR_RETURN(const pb::EnumValueDescriptor* value,
                          ReadEnum(json, *field->enum_type()));
      return put(&R::SetEnum, &R::AddEnum, value);
    }
    default:
      return BadInput(": no file has a field of type ", field->cpp_type_name());
  }
}

absl::Status ReadField(element json, pb::Message& message, const Field* field) {
  if (json.is_null()) return absl::OkStatus();
  if (!field->is_repeated()) return ReadOne(json, message, field);
  if (field->is_map()) {
    if (!json.is_object()) return Expected("an object", json);
    absl::flat_hash_set<std::string_view> seen;
    for (const auto [key, value] : simdjson::dom::object(json)) {
      if (!seen.insert(key).second) return BadInput(": the key ", Quote(key), " is given twice");
      pb::Message& entry = *message.GetReflection()->AddMessage(&message, field);
      entry.GetReflection()->SetString(&entry, entry.GetDescriptor()->map_key(), std::string(key));
      SW_RETURN_IF_ERROR(
          Under("." + Printable(key), ReadOne(value, entry, entry.GetDescriptor()->map_value())));
    }
    return absl::OkStatus();
  }
  if (!json.is_array()) return Expected("a list", json);
  size_t index = 0;
  for (const element item : simdjson::dom::array(json)) {
    if (absl::Status status = ReadOne(item, message, field); !status.ok()) {
      return Under(absl::StrCat("[", index, "]"), status);
    }
    ++index;
  }
  return absl::OkStatus();
}

absl::StatusOr<const Field*> FindField(const pb::Descriptor& type, std::string_view key) {
  if (const Field* field = type.FindFieldByName(key)) return field;
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) {
    if (Keyword(type.field(i)->name()) == Keyword(key)) return type.field(i);
    names.emplace_back(type.field(i)->name());
  }
  return BadInput(": unknown key ", Quote(key), "; the keys are ", QuoteList(names, 30),
                  Suggestion(key, names));
}

absl::Status ReadMessage(element json, pb::Message& message) {
  if (auto* value = pb::DynamicCastMessage<pb::Value>(&message)) return ReadValue(json, *value);
  if (!json.is_object()) return Expected("an object", json);
  if (auto* fields = pb::DynamicCastMessage<pb::Struct>(&message)) return ReadStruct(json, *fields);
  std::vector<const Field*> seen;
  for (const auto [key, value] : simdjson::dom::object(json)) {
    SW_ASSIGN_OR_RETURN(const Field* field, FindField(*message.GetDescriptor(), key));
    for (const Field* other : seen) {
      if (other == field) return BadInput(": the key ", Quote(key), " is given twice");
      if (field->real_containing_oneof() != nullptr &&
          field->real_containing_oneof() == other->real_containing_oneof()) {
        return BadInput(": give ", other->name(), " or ", field->name(), ", not both");
      }
    }
    seen.push_back(field);
    if (absl::Status status = ReadField(value, message, field); !status.ok()) {
      return Under(absl::StrCat(".", field->name()), status);
    }
  }
  return absl::OkStatus();
}

// For text that simdjson gave up on early, since Boost's parser recurses without limit.
bool NestsTooDeep(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxNesting; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += c == '[' || c == '{' ? 1 : c == ']' || c == '}' ? -1 : 0;
  }
  return depth > kMaxNesting;
}

// What JavaScript, Python and Markdown allow and JSON does not: its start, its name, and the fix.
constexpr std::array<std::string_view, 3> kExtensions[] = {
    {"//", "// comment", "remove it"},
    {"/*", "/* comment", "remove it"},
    {"#", "# comment", "remove it"},
    {"```", "``` fence", "remove it"},
    {"'", "single quotation marks", "use double ones"},
    {"True", "True", "write true"},
    {"False", "False", "write false"},
    {"None", "None", "write null"},
    {"NaN", "NaN", "give a number"},
    {"Infinity", "Infinity", "give a number"}};

absl::Status CheckNoExtensions(std::string_view text) {
  const auto found = [&](size_t at, std::string_view what, std::string_view fix) {
    return BadInput("invalid JSON, at line ", 1 + std::ranges::count(text.substr(0, at), '\n'),
                    ": JSON allows no ", what, "; ", fix);
  };
  bool quoted = false;
  size_t last = 0;  // Of the characters before that are not white space.
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\n') break;  // A quotation mark is missing.
    if (quoted || absl::ascii_isspace(c)) continue;
    for (const auto& [mark, what, fix] : kExtensions) {
      if (c == mark[0] && text.substr(i).starts_with(mark)) return found(i, what, fix);
    }
    if ((c == '}' || c == ']') && text[last] == ',') {
      return found(last, "comma after a last item", "remove it");
    }
    last = i;
  }
  return absl::OkStatus();
}

// simdjson does not say where an error is, so a file that has one goes to Boost's slower parser.
absl::Status SyntaxError(const std::string& text, simdjson::error_code code) {
  constexpr size_t kLargestReparsed = 32 << 20;
  if (code == simdjson::DEPTH_ERROR || NestsTooDeep(text)) {
    return BadInput("the JSON is nested past the limit of ", kMaxNesting);
  }

  if (code == simdjson::BIGINT_ERROR) return BadInput("a number in the JSON overflows 64 bits");
  if (code == simdjson::UTF8_ERROR) {
    return BadInput("the JSON is neither UTF-8 nor marked as UTF-16");
  }
  SW_RETURN_IF_ERROR(CheckNoExtensions(text));
  const std::string_view plain = absl::StripAsciiWhitespace(text);
  const std::string_view lead = plain.starts_with('{') && !plain.ends_with('}')
                                    ? "invalid JSON, which seems to be cut off"
                                    : "invalid JSON";
  try {
    std::istringstream stream(text.size() > kLargestReparsed ? "0" : text);
    boost::property_tree::ptree ignored;
    boost::property_tree::read_json(stream, ignored);
  } catch (const boost::property_tree::json_parser_error& error) {
    return BadInput(lead, ", at line ", error.line(), ": ", error.message());
  }
  return BadInput(lead, code == simdjson::NUMBER_ERROR ? ": a number overflows" : "");
}

}  // namespace

bool LooksLikeJson(std::string_view bytes) {
  constexpr size_t kEnoughBytes = 4096;
  const std::string start = DecodeText(bytes.substr(0, kEnoughBytes));
  const std::string_view text = absl::StripLeadingAsciiWhitespace(start);
  return text.starts_with('{') || text.starts_with('[') || text.starts_with("//") ||
         text.starts_with("/*") || text.starts_with("```");
}

struct JsonDocument::Impl {
  std::optional<element> Find(std::string_view wanted) const {
    for (const auto [key, value] : simdjson::dom::object(document.root())) {
      if (Keyword(key) == Keyword(wanted)) return value;
    }
    return std::nullopt;
  }

  simdjson::dom::document document;
};

JsonDocument::JsonDocument(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
JsonDocument::JsonDocument(JsonDocument&&) noexcept = default;
JsonDocument& JsonDocument::operator=(JsonDocument&&) noexcept = default;
JsonDocument::~JsonDocument() = default;

absl::StatusOr<JsonDocument> JsonDocument::Parse(std::string_view bytes) {
  const std::string text = DecodeText(bytes);
  auto impl = std::make_unique<Impl>();
  simdjson::dom::parser parser;
  simdjson::error_code code = parser.allocate(text.size(), kMaxNesting + 1);
  if (code == simdjson::SUCCESS) code = parser.parse_into_document(impl->document, text).error();
  if (code != simdjson::SUCCESS) return SyntaxError(text, code);
  if (!impl->document.root().is_object()) return BadInput("the JSON must be one object, in braces");
  return JsonDocument(std::move(impl));
}

bool JsonDocument::Has(std::string_view key) const { return impl_->Find(key).has_value(); }

std::optional<int64_t> JsonDocument::Integer(std::string_view key) const {
  const std::optional<element> value = impl_->Find(key);
  return value ? WholeNumber(*value) : std::nullopt;
}

size_t JsonDocument::ListSize(std::string_view key) const {
  const std::optional<element> value = impl_->Find(key);
  return value && value->is_array() ? simdjson::dom::array(*value).size() : 0;
}

absl::Status JsonDocument::ReadInto(pb::Message& message) const {
  const absl::Status status = ReadMessage(impl_->document.root(), message);
  if (status.ok()) return status;
  return BadInput(status.message().substr(status.message().find_first_not_of(".: ")));
}

}  // namespace shardwright
