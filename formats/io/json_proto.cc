// Between JSON and messages, with protobuf's parser and printer. The parser knows only the exact
// names of fields and enum values, so a document is first written again with those.
#include <google/protobuf/json/json.h>
#include <re2/re2.h>

#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/json.h"

namespace shardwright {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;
using Json = boost::json::value;
using boost::json::serialize;

// Errors are built from the inside out: each level puts its key or index in front of the path.
template <typename... Pieces>
absl::Status Under(const absl::Status& status, const Pieces&... step) {
  return status.ok() ? status : BadInput(step..., status.message());
}

absl::Status Expected(std::string_view what, const Json& json) {
  return BadInput(": needs ", what, ", but is ", Quote(serialize(json)));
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

// By its number, or by its name with or without the type's prefix.
absl::StatusOr<int> FindEnumValue(const pb::EnumDescriptor& type, const Json& json) {
  const std::string wanted = json.is_string() ? Keyword(json.get_string()) : serialize(json);
  std::vector<std::string> names;
  for (int i = 0; i < type.value_count(); ++i) {
    const int number = type.value(i)->number();
    const std::string name = Keyword(names.emplace_back(type.value(i)->name()));
    if (wanted == name || Keyword(type.name()) + wanted == name || wanted == absl::StrCat(number)) {
      return number;
    }
  }
  return Expected("one of " + QuoteList(names), json);
}

// Each item that is written is followed by a comma.
void Close(std::string& text, char bracket) {
  if (text.ends_with(',')) text.pop_back();
  (text += bracket) += ',';
}

absl::Status RespellMessage(const Json& json, const pb::Descriptor& type, std::string& text);

absl::Status RespellItem(const Json& json, const Field& field, std::string& text) {
  if (field.message_type() != nullptr) return RespellMessage(json, *field.message_type(), text);
  if (field.enum_type() != nullptr) {
    SW_ASSIGN_OR_RETURN(const int number, FindEnumValue(*field.enum_type(), json));
    absl::StrAppend(&text, number, ",");
  } else if (field.cpp_type() == Field::CPPTYPE_STRING) {
    if (!json.is_string()) return Expected("text", json);
    absl::StrAppend(&text, serialize(json), ",");
  } else if (!json.is_string()) {
    absl::StrAppend(&text, serialize(json), ",");
  } else if (bool truth = false; field.type() == Field::TYPE_BOOL) {
    if (!absl::SimpleAtob(json.get_string(), &truth)) return Expected("true or false", json);
    text += truth ? "true," : "false,";
  } else {
    const std::string_view digits = absl::StripAsciiWhitespace(json.get_string());
    if (double number = 0; !absl::SimpleAtod(digits, &number) || std::isnan(number)) {
      return Expected("a number", json);
    }
    absl::StrAppend(&text, "\"", digits, "\",");
  }
  return absl::OkStatus();
}

absl::Status RespellField(const Json& json, const Field& field, std::string& text) {
  if (!field.is_repeated()) return RespellItem(json, field, text);
  if (field.is_map()) {  // Its keys are the user's own, and its values are no messages of ours.
    if (!json.is_object()) return Expected("an object", json);
    absl::StrAppend(&text, serialize(json), ",");
    return absl::OkStatus();
  }
  if (!json.is_array()) return Expected("a list", json);
  text += '[';
  for (size_t index = 0; const Json& item : json.get_array()) {
    SW_RETURN_IF_ERROR(Under(RespellItem(item, field, text), "[", index++, "]"));
  }
  Close(text, ']');
  return absl::OkStatus();
}

absl::Status RespellMessage(const Json& json, const pb::Descriptor& type, std::string& text) {
  if (type.file()->package() == "google.protobuf") {
    absl::StrAppend(&text, serialize(json), ",");
    return absl::OkStatus();
  }
  if (!json.is_object()) return Expected("an object", json);
  text += '{';
  absl::InlinedVector<const Field*, 16> seen;
  for (const auto& [key, value] : json.get_object()) {
    SW_ASSIGN_OR_RETURN(const Field* field, FindField(type, key));
    if (value.is_null()) continue;
    for (const Field* other : seen) {  // Protobuf would keep the last of the two.
      if (other == field) return BadInput(": the key ", Quote(key), " is given twice");
      if (field->real_containing_oneof() != nullptr &&
          field->real_containing_oneof() == other->real_containing_oneof()) {
        return BadInput(": give ", other->name(), " or ", field->name(), ", not both");
      }
    }
    seen.push_back(field);
    absl::StrAppend(&text, "\"", field->name(), "\":");
    SW_RETURN_IF_ERROR(Under(RespellField(value, *field, text), ".", field->name()));
  }
  Close(text, '}');
  return absl::OkStatus();
}

// The path and the cause in an error of protobuf's, which it pads with spaces at random. Its line
// and column are not those of the user's file.
absl::Status PathAndCause(const absl::Status& status) {
  static const LazyRE2 kError = {R"(.*? @ (\S+): .*?\(offset \d+\): (.*))"};
  std::string message = Printable(status.message());
  absl::RemoveExtraAsciiWhitespace(&message);
  RE2::Replace(&message, *kError, R"(\1: \2)");
  return BadInput(message);
}

}  // namespace

absl::Status JsonDocument::ReadInto(pb::Message& message) const {
  std::string text;
  if (const absl::Status error = RespellMessage(*root_, *message.GetDescriptor(), text);
      !error.ok()) {
    return BadInput(error.message().substr(error.message().find_first_not_of(".: ")));
  }
  text.pop_back();
  const absl::Status status =
      pb::json::JsonStringToMessage(text, &message, {.allow_legacy_nonconformant_behavior = false});
  return status.ok() ? status : PathAndCause(status);
}

absl::StatusOr<std::string> ToJson(const pb::Message& message) {
  std::string text;
  const absl::Status status =
      pb::json::MessageToJsonString(message, &text,
                                    {.add_whitespace = true,
                                     .always_print_fields_with_no_presence = true,
                                     .preserve_proto_field_names = true});
  if (!status.ok()) return absl::InternalError(status.message());
  return text;
}

}  // namespace shardwright
