// Protobuf's wire format, a field at a time. A parsed message can be a hundred times the size of
// its bytes, so the server itself parses none.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace google::protobuf {
class Descriptor;
}

namespace shardwright {

struct WireField {
  int number;
  bool delimited;
  std::string_view whole, value;
};

// Takes the first field off `bytes`. Nothing if there is none, or it is damaged or a group.
std::optional<WireField> TakeField(std::string_view& bytes);

// What comes before the `size` bytes of a message that is field `number` of another.
std::string FieldPrefix(int number, size_t size);

// Leaves only the message that is field `number`. False if the bytes are damaged.
bool KeepField(int number, std::string& bytes);

// Sorts the entries of each map in `request`, which encoders write in any order, and returns a
// digest of the result and its type. The meaning stays the same, and so does any damage.
std::string CallKey(const google::protobuf::Descriptor& type, std::string& request);

}  // namespace shardwright
