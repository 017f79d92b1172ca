// ToJson. It writes what protobuf's own printer does, byte for byte, but several times as fast,
// since a plan is written after its search was told to stop. The rare cases go to that printer.
#include <google/protobuf/json/json.h>
#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "formats/json.h"

namespace shardwright {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

bool NeedsNoEscape(char c) {
  return c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '<' && c != '>';
}

class JsonWriter {
 public:
  absl::StatusOr<std::string> Write(const pb::Message& message) && {
    PutMessage(message, 0);
    if (!status_.ok()) return absl::InternalError(status_.message());
    return std::move(text_ += '\n');
  }

 private:
  struct Type {
    bool plain = true;  // It has no maps or floats, and is none of protobuf's own.
    std::vector<std::pair<const Field*, std::string>> keys;  // By field number.
  };

  const Type& TypeOf(const pb::Descriptor& descriptor) {
    const auto [entry, added] = types_.try_emplace(&descriptor);
    Type& type = entry->second;
    if (!added) return type;
    type.plain = descriptor.file()->package() != "google.protobuf";
    for (int i = 0; i < descriptor.field_count(); ++i) {
      const Field* field = descriptor.field(i);
      type.plain &= !field->is_map() && field->cpp_type() != Field::CPPTYPE_FLOAT;
      type.keys.emplace_back(field, absl::StrCat("\"", field->name(), "\": "));
    }
    std::ranges::sort(type.keys, {}, [](const auto& key) { return key.first->number(); });
    return type;
  }

  void NewLine(int depth) {
    text_ += '\n';
    text_.append(depth, ' ');
  }

  void Delegate(const pb::Message& message, int depth) {
    pb::json::PrintOptions options;
    options.add_whitespace = true;
    options.always_print_fields_with_no_presence = true;
    options.preserve_proto_field_names = true;
    std::string json;
    status_.Update(pb::json::MessageToJsonString(message, &json, options));
    if (json.ends_with('\n')) json.pop_back();
    for (const char c : json) {
      text_ += c;
      if (c == '\n') text_.append(depth, ' ');
    }
  }

  void PutQuoted(std::string_view text) { ((text_ += '"') += text) += '"'; }

  void PutString(const std::string& text) {
    if (std::ranges::all_of(text, NeedsNoEscape)) {
      PutQuoted(text);
      return;
    }
    pb::Value value;
    value.set_string_value(text);
    Delegate(value, 0);
  }

  // With 15 digits if they give the same number back, and else with 17.
  void PutDouble(double number) {
    if (!std::isfinite(number)) {
      PutQuoted(std::isnan(number) ? "NaN" : (number > 0 ? "Infinity" : "-Infinity"));
      return;
    }
    char digits[32];
    const auto print = [&](int precision) {
      return std::to_chars(digits, std::end(digits), number, std::chars_format::general, precision)
          .ptr;
    };
    char* end = print(15);
    double again = 0;
    std::from_chars(digits, end, again);
    text_.append(digits, again == number ? end : print(17));
  }

  // `index` is negative unless the field is repeated.
  void PutValue(const pb::Message& message, const pb::Reflection& reflection, const Field* field,
                int index, int depth) {
    using R = pb::Reflection;
    const auto get = [&](auto one, auto repeated) {
      return index < 0 ? (reflection.*one)(message, field)
                       : (reflection.*repeated)(message, field, index);
    };
    switch (field->cpp_type()) {
      case Field::CPPTYPE_MESSAGE:
        PutMessage(index < 0 ? reflection.GetMessage(message, field)
                             : reflection.GetRepeatedMessage(message, field, index),
                   depth);
        break;
      case Field::CPPTYPE_STRING: {
        const std::string& text =
            index < 0 ? reflection.GetStringReference(message, field, &scratch_)
                      : reflection.GetRepeatedStringReference(message, field, index, &scratch_);
        field->type() == Field::TYPE_BYTES ? PutQuoted(absl::Base64Escape(text)) : PutString(text);
        break;
      }
      case Field::CPPTYPE_ENUM: {
        const int number = get(&R::GetEnumValue, &R::GetRepeatedEnumValue);
        const pb::EnumValueDescriptor* known = field->enum_type()->FindValueByNumber(number);
        known != nullptr ? PutQuoted(known->name()) : absl::StrAppend(&text_, number);
        break;
      }
      case Field::CPPTYPE_INT32:
        text_ += absl::AlphaNum(get(&R::GetInt32, &R::GetRepeatedInt32)).Piece();
        break;
      case Field::CPPTYPE_UINT32:
        text_ += absl::AlphaNum(get(&R::GetUInt32, &R::GetRepeatedUInt32)).Piece();
        break;
      case Field::CPPTYPE_INT64:
        PutQuoted(absl::AlphaNum(get(&R::GetInt64, &R::GetRepeatedInt64)).Piece());
        break;
      case Field::CPPTYPE_UINT64:
        PutQuoted(absl::AlphaNum(get(&R::GetUInt64, &R::GetRepeatedUInt64)).Piece());
        break;
      case Field::CPPTYPE_BOOL:
        text_ += get(&R::GetBool, &R::GetRepeatedBool) ? "true" : "false";
        break;
      default:
        PutDouble(get(&R::GetDouble, &R::GetRepeatedDouble));
    }
  }

  void PutList(const pb::Message& message, const pb::Reflection& reflection, const Field* field,
               int depth) {
    const int size = reflection.FieldSize(message, field);
    text_ += '[';
    for (int i = 0; i < size; ++i) {
      if (i > 0) text_ += ',';
      NewLine(depth + 1);
      PutValue(message, reflection, field, i, depth + 1);
    }
    if (size > 0) NewLine(depth);
    text_ += ']';
  }

  void PutMessage(const pb::Message& message, int depth) {
    const Type& type = TypeOf(*message.GetDescriptor());
    if (!type.plain) {
      Delegate(message, depth);
      return;
    }
    const pb::Reflection& reflection = *message.GetReflection();
    bool any = false;
    text_ += '{';
    for (const auto& [field, key] : type.keys) {
      if (field->has_presence() && !reflection.HasField(message, field)) continue;
      if (std::exchange(any, true)) text_ += ',';
      NewLine(depth + 1);
      text_ += key;
      if (field->is_repeated()) {
        PutList(message, reflection, field, depth + 1);
      } else {
        PutValue(message, reflection, field, -1, depth + 1);
      }
    }
    if (any) NewLine(depth);
    text_ += '}';
  }

  absl::node_hash_map<const pb::Descriptor*, Type> types_;
  std::string text_, scratch_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::string> ToJson(const pb::Message& message) {
  return JsonWriter().Write(message);
}

}  // namespace shardwright
