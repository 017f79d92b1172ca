#include "formats/io/json.h"

#include <algorithm>
#include <array>
#include <boost/json/monotonic_resource.hpp>
#include <boost/json/value.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/file.h"
#include "formats/io/json_parser.h"

namespace shardwright {
namespace {

using Json = boost::json::value;

// What JavaScript, Python and Markdown allow and JSON does not: how it starts, and what to say.
constexpr std::array<std::string_view, 2> kExtensions[] = {
    {"//", "// comment; remove it"},
    {"/*", "/* comment; remove it"},
    {"#", "# comment; remove it"},
    {"```", "``` fence; remove it"},
    {"'", "single quotation marks; use double ones"},
    {"True", "True; write true"},
    {"False", "False; write false"},
    {"None", "None; write null"},
    {"NaN", "NaN; give a number"},
    {"Infinity", "Infinity; give a number"}};

// Boost's own parse() would let a repeated key replace the first, and round a long integer.
class TreeBuilder : public JsonVisitor {
 public:
  TreeBuilder(std::string_view text, Json& root) : text_(text), member_(&root) {}

  absl::Status OnToken(JsonToken token, std::string_view text) override {
    if (token == JsonToken::kEnd) {
      open_.pop_back();
    } else if (token == JsonToken::kKey) {
      const auto [member, added] = open_.back()->get_object().emplace(text, nullptr);
      if (!added) return BadInput(Place(), "the key ", Quote(text), " is given twice");
      member_ = &member->value();
    } else if (token == JsonToken::kNumber) {
      return OnNumber(text);
    } else {
      Json& next = Next();
      if (token == JsonToken::kString) next = text;
      if (token == JsonToken::kBool) next = text == "true";
      if (token == JsonToken::kObject) next.emplace_object();
      if (token == JsonToken::kList) next.emplace_array();
      if (next.is_structured()) open_.push_back(&next);
    }
    return absl::OkStatus();
  }

  // A google.protobuf.Value holds numbers as doubles, so one that a double would round is quoted.
  absl::Status OnInteger(int64_t value) override {
    Next() =
        std::abs(static_cast<double>(value)) < 0x1p53 ? Json(value) : Json(absl::StrCat(value));
    return absl::OkStatus();
  }

  absl::Status OnSyntaxError(int64_t offset, std::string_view cause) override {
    const auto error = [](std::string_view before, const auto&... pieces) {
      return BadInput("invalid JSON, at line ", 1 + std::ranges::count(before, '\n'), ": ",
                      pieces...);
    };
    if (boost::locale::conv::utf_to_utf<char>(text_.begin(), text_.end()) != text_) {
      return BadInput("the JSON is neither UTF-8 nor marked as UTF-16");
    }
    const std::string_view before = text_.substr(0, offset);
    const std::string_view rest = text_.substr(offset);
    for (const auto& [start, advice] : kExtensions) {
      if (rest.starts_with(start)) return error(before, "JSON allows no ", advice);
    }
    if (const std::string_view last = absl::StripTrailingAsciiWhitespace(before);
        last.ends_with(',') && (rest.starts_with('}') || rest.starts_with(']'))) {
      return error(last, "JSON allows no comma after a last item; remove it");
    }
    return error(before, cause, rest.empty() ? "" : " at " + Quote(rest.substr(0, 20)));
  }

 private:
  // Of the innermost open object or list, such as "ops[1].attrs: ".
  std::string Place() const {
    std::string path;
    for (size_t i = 0; i + 1 < open_.size(); ++i) {
      if (const auto* list = open_[i]->if_array()) {
        absl::StrAppend(&path, "[", list->size() - 1, "]");
      } else {
        absl::StrAppend(&path, i > 0 ? "." : "", Printable(open_[i]->get_object().rbegin()->key()));
      }
    }
    return path.empty() ? "" : path + ": ";
  }

  Json& Next() {
    if (open_.empty() || open_.back()->is_object()) return *member_;
    return open_.back()->get_array().emplace_back(nullptr);
  }

  absl::Status OnNumber(std::string_view text) {
    const bool whole = text.find_first_of(".eE") == std::string_view::npos;
    if (uint64_t large = 0; whole && absl::SimpleAtoi(text, &large)) {
      Next() = text;
    } else if (double number = 0;
               !whole && absl::SimpleAtod(text, &number) && std::isfinite(number)) {
      Next() = number;
    } else {
      return BadInput(Place(), "the number ", Quote(text), " overflows 64 bits");
    }
    return absl::OkStatus();
  }

  std::string_view text_;
  std::vector<Json*> open_;
  Json* member_;  // The value of the last key.
};

}  // namespace

bool LooksLikeJson(std::string_view bytes) {
  constexpr size_t kEnoughBytes = 4096;
  const std::string start = DecodeText(bytes.substr(0, kEnoughBytes));
  const std::string_view text = absl::StripLeadingAsciiWhitespace(start);
  return text.starts_with('{') || text.starts_with('[') || text.starts_with("//") ||
         text.starts_with("/*") || text.starts_with("```");
}

absl::StatusOr<JsonDocument> JsonDocument::Parse(std::string_view bytes) {
  const std::string text = DecodeText(bytes);
  auto root =
      std::make_shared<Json>(boost::json::make_shared_resource<boost::json::monotonic_resource>());
  TreeBuilder builder(text, *root);
  SW_RETURN_IF_ERROR(ParseJson(StreamOf(text), SIZE_MAX, builder));
  if (!root->is_object()) return BadInput("the JSON must be one object, in braces");
  return JsonDocument(std::move(root));
}

const Json* JsonDocument::Find(std::string_view key) const {
  for (const auto& member : root_->get_object()) {
    if (Keyword(member.key()) == Keyword(key)) return &member.value();
  }
  return nullptr;
}

std::optional<int64_t> JsonDocument::Integer(std::string_view key) const {
  const Json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (int64_t whole = 0; value->is_string() && absl::SimpleAtoi(value->get_string(), &whole)) {
    return whole;
  }
  const auto whole = value->try_to_number<int64_t>();
  return whole ? std::optional(*whole) : std::nullopt;
}

size_t JsonDocument::ListSize(std::string_view key) const {
  const Json* value = Find(key);
  return value != nullptr && value->is_array() ? value->get_array().size() : 0;
}

}  // namespace shardwright
