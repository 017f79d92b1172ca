#include "service/flags/options.h"

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <limits>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/proto/flags.h"
#include "graph/mesh.h"
#include "service/flags/choices.h"
#include "service/flags/flag_values.h"

namespace shardwright {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::StatusOr<std::string> EnumValue(const std::string& flag, const std::string& text,
                                      const google::protobuf::EnumDescriptor& type) {
  const std::vector<std::string> names = ChoicesOf(type);
  for (int i = 0; i < std::ssize(names); ++i) {
    if (Keyword(names[i]) == Keyword(text)) return std::string(type.value(i + 1)->name());
  }
  return BadInput(flag, " is ", Quote(text), "; use ",
                  absl::StrJoin(names.begin(), names.end() - 1, ", "), " or ", names.back(),
                  Suggestion(text, names));
}

absl::StatusOr<double> RealValue(const std::string& flag, const std::string& text,
                                 const v1::Flag& rules) {
  if (rules.syntax() == v1::Flag::SYNTAX_DURATION) return ParseDuration(flag, text);
  if (rules.syntax() == v1::Flag::SYNTAX_DOLLARS) return ParseDollars(flag, text);
  if (rules.syntax() == v1::Flag::SYNTAX_TOKENS) return ParseTokens(flag, text);
  SW_ASSIGN_OR_RETURN(const double number, Number(flag, text));
  if (number == 0 && rules.positive()) return BadInput(flag, " is 0; give a positive number");
  return number;
}

absl::StatusOr<int64_t> WholeValue(const std::string& flag, const std::string& text,
                                   const v1::Flag& rules) {
  if (rules.syntax() == v1::Flag::SYNTAX_TOKENS) return ParseTokens(flag, text);
  if (rules.syntax() != v1::Flag::SYNTAX_SIZE) return Whole(flag, text, rules.positive() ? 1 : 0);
  return rules.positive() ? Size(flag, text) : SizeOrZero(flag, text, 1 << 20);
}

// One value, checked, in protobuf's text format.
absl::StatusOr<std::string> Literal(const std::string& flag, const std::string& text,
                                    const v1::Flag& rules, const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return "true";
    case FieldDescriptor::CPPTYPE_STRING: {
      // A launch quotes its paths, which must arrive as they are.
      const bool verbatim = field.containing_type()->name() == "LaunchOptions" &&
                            boost::locale::conv::utf_to_utf<char>(text) == text;
      return absl::StrCat("\"", absl::CEscape(verbatim ? text : Printable(text)), "\"");
    }
    case FieldDescriptor::CPPTYPE_ENUM:
      return EnumValue(flag, text, *field.enum_type());
    case FieldDescriptor::CPPTYPE_FLOAT:
    case FieldDescriptor::CPPTYPE_DOUBLE: {
      SW_ASSIGN_OR_RETURN(const double number, RealValue(flag, text, rules));
      return absl::StrFormat("%.17g", number);
    }
    default: {
      SW_ASSIGN_OR_RETURN(const int64_t whole, WholeValue(flag, text, rules));
      const bool narrow = field.cpp_type() == FieldDescriptor::CPPTYPE_INT32;
      return absl::StrCat(narrow ? std::min<int64_t>(whole, std::numeric_limits<int32_t>::max())
                                 : whole);
    }
  }
}

// The same for each value of a field that is not a map.
absl::StatusOr<std::vector<std::string>> Literals(const std::string& flag, const FlagField& option,
                                                  std::vector<std::string> texts) {
  if (option.flag.syntax() == v1::Flag::SYNTAX_MESH) {
    SW_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, At(flag, ParseMeshSizes(texts[0])));
    return std::vector{absl::StrJoin(sizes, ",")};
  }
  if (option.flag.syntax() == v1::Flag::SYNTAX_LIST) {
    const std::string list = absl::StrJoin(texts, ",");
    texts = {list};
    if (option.field.is_repeated()) texts = absl::StrSplit(list, ',', absl::SkipWhitespace());
  }
  for (std::string& text : texts) {
    SW_ASSIGN_OR_RETURN(text, Literal(flag, text, option.flag, option.field));
  }
  return texts;
}

absl::StatusOr<std::vector<std::string>> MapEntries(const std::string& flag,
                                                    const FlagField& option,
                                                    const std::vector<std::string>& texts) {
  const google::protobuf::Descriptor& entry = *option.field.message_type();
  std::vector<std::string> entries;
  std::set<std::string> keys;
  for (const std::string& text : texts) {
    const size_t equals = text.rfind('=');
    if (equals == std::string::npos) {
      return BadInput(flag, " is ", Quote(text), "; write ", option.flag.metavar());
    }
    const std::string name = Printable(text.substr(0, equals));
    if (!keys.insert(name).second) return BadInput(flag, " ", Quote(name), " is given twice");
    SW_ASSIGN_OR_RETURN(const std::string key, Literal(flag, name, option.flag, *entry.map_key()));
    SW_ASSIGN_OR_RETURN(const std::string value,
                        Literal(absl::StrCat(flag, " ", name), text.substr(equals + 1), option.flag,
                                *entry.map_value()));
    entries.push_back(absl::StrCat("{key: ", key, " value: ", value, "}"));
  }
  return entries;
}

using GivenOptions = decltype(Arguments::options);

// `--batch 4Mtok` is `--batch-tokens 4M`, and a length may name its unit too.
absl::StatusOr<GivenOptions> WithoutTokensUnits(const Arguments& arguments) {
  GivenOptions options = arguments.options;
  for (const std::string name : {"batch", "batch-tokens", "seq"}) {
    const std::string text = arguments.Option(name).value_or("");
    const std::optional<std::string_view> count = WithoutTokensUnit(text);
    if (!count) continue;
    if (name == "batch" && arguments.Option("batch-tokens")) {
      return BadInput("--batch and --batch-tokens both give the batch; leave one out");
    }
    SW_RETURN_IF_ERROR(ParseCount("--" + name, *count, 1).status());
    options.erase(name);
    options[name == "batch" ? "batch-tokens" : name] = {std::string(*count)};
  }
  return options;
}

}  // namespace

absl::Status ReadOptions(const Arguments& arguments, Message& message) {
  SW_ASSIGN_OR_RETURN(const GivenOptions options, WithoutTokensUnits(arguments));
  for (const FlagField& option : FlagFields(*message.GetDescriptor())) {
    const auto given = options.find(option.name);
    if (given == options.end() || given->second.empty()) continue;
    const std::string flag = "--" + option.name;
    SW_ASSIGN_OR_RETURN(const std::vector<std::string> values,
                        option.field.is_map() ? MapEntries(flag, option, given->second)
                                              : Literals(flag, option, given->second));
    const std::string value =
        option.field.is_repeated() ? "[" + absl::StrJoin(values, ",") + "]" : values[0];
    if (!google::protobuf::TextFormat::MergeFromString(
            absl::StrCat(option.field.name(), ": ", value), &message)) {
      return BadInput(flag, " cannot hold ", Quote(value));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardwright
