#include "formats/io/json_parser.h"

#include <boost/json/basic_parser_impl.hpp>
#include <boost/json/src.hpp>
#include <string>

#include "base/limits.h"
#include "base/status.h"

namespace shardwright {
namespace {

// Joins the tokens that span two blocks. Boost.JSON fixes the names of the members.
struct JsonEvents {
  using enum JsonToken;
  using Error = boost::system::error_code;
  using Text = boost::json::string_view;

  static constexpr size_t max_object_size = SIZE_MAX, max_array_size = SIZE_MAX;
  static constexpr size_t max_key_size = SIZE_MAX, max_string_size = SIZE_MAX;

  static bool on_document_begin(Error&) { return true; }
  static bool on_document_end(Error&) { return true; }
  static bool on_comment_part(Text, Error&) { return true; }
  static bool on_comment(Text, Error&) { return true; }
  bool on_object_begin(Error& error) { return Visit(kObject, "", error); }
  bool on_object_end(size_t, Error& error) { return Visit(kEnd, "", error); }
  bool on_array_begin(Error& error) { return Visit(kList, "", error); }
  bool on_array_end(size_t, Error& error) { return Visit(kEnd, "", error); }
  bool on_key_part(Text part, size_t, Error& error) { return Gather(part, error); }
  bool on_key(Text last, size_t, Error& error) { return Visit(kKey, last, error); }
  bool on_string_part(Text part, size_t, Error& error) { return Gather(part, error); }
  bool on_string(Text last, size_t, Error& error) { return Visit(kString, last, error); }
  bool on_number_part(Text part, Error& error) { return Gather(part, error); }
  bool on_uint64(uint64_t, Text last, Error& error) { return Visit(kNumber, last, error); }
  bool on_double(double, Text last, Error& error) { return Visit(kNumber, last, error); }
  bool on_bool(bool value, Error& error) { return Visit(kBool, value ? "true" : "false", error); }
  bool on_null(Error& error) { return Visit(kNull, "", error); }
  bool on_int64(int64_t value, Text, Error& error) {
    return Check(visitor->OnInteger(value), error);
  }

  bool Gather(Text part, Error& error) {
    text += part;
    if (text.size() > max_token_bytes) error = boost::json::error::string_too_large;
    return !error;
  }
  bool Visit(JsonToken token, Text last, Error& error) {
    return Gather(last, error) && Check(visitor->OnToken(token, text), error);
  }
  bool Check(const absl::Status& result, Error& error) {
    text.clear();
    if (result.ok()) [[likely]] {
      return true;
    }
    status = result;
    error = boost::json::error::exception;
    return false;
  }

  JsonVisitor* visitor;
  size_t max_token_bytes;
  std::string text;
  absl::Status status;
};

}  // namespace

absl::Status ParseJson(ByteStream text, size_t max_token_bytes, JsonVisitor& visitor) {
  using boost::json::error;
  boost::json::basic_parser<JsonEvents> parser(boost::json::parse_options{.max_depth = kMaxNesting},
                                               JsonEvents{&visitor, max_token_bytes});
  for (int64_t offset = 0;;) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, text());
    boost::system::error_code code;
    size_t used =
        parser.done() ? 0 : parser.write_some(!block.empty(), block.data(), block.size(), code);
    SW_RETURN_IF_ERROR(parser.handler().status);
    if (!code) {
      used = block.find_first_not_of(" \t\r\n", used);
      if (used != std::string_view::npos) code = error::extra_data;
    }
    if (code == error::too_deep) {
      return BadInput("the JSON is nested past the limit of ", kMaxNesting);
    }
    if (code == error::incomplete) return visitor.OnSyntaxError(offset, "it seems to be cut off");
    if (code) return visitor.OnSyntaxError(offset + static_cast<int64_t>(used), code.message());
    if (block.empty()) return absl::OkStatus();
    offset += std::ssize(block);
  }
}

}  // namespace shardwright
