#include "service/server/core/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <array>
#include <cstring>

namespace shardwright {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

std::optional<WireField> TakeField(std::string_view& bytes) {
  CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                         static_cast<int>(bytes.size()));
  const uint32_t tag = input.ReadTag();
  const auto type = WireFormatLite::GetTagWireType(tag);
  const bool delimited = type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
  int size = 0;
  if (type == WireFormatLite::WIRETYPE_START_GROUP) return std::nullopt;
  if (delimited && !input.ReadVarintSizeAsInt(&size)) return std::nullopt;
  const int start = input.CurrentPosition();
  if (!(delimited ? input.Skip(size) : WireFormatLite::SkipField(&input, tag))) return std::nullopt;
  const std::string_view whole = bytes.substr(0, input.CurrentPosition());
  bytes.remove_prefix(whole.size());
  return WireField{WireFormatLite::GetTagFieldNumber(tag), delimited, whole, whole.substr(start)};
}

std::string FieldPrefix(int number, size_t size) {
  std::array<uint8_t, 16> buffer = {};
  uint8_t* end = CodedOutputStream::WriteTagToArray(
      WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED), buffer.data());
  return {buffer.data(), CodedOutputStream::WriteVarint64ToArray(size, end)};
}

// A message that is given twice is merged, which is the same as joining its bytes.
bool KeepField(int number, std::string& bytes) {
  size_t kept = 0;
  for (std::string_view rest = bytes; !rest.empty();) {
    const std::optional<WireField> field = TakeField(rest);
    if (!field) return false;
    if (field->number != number || !field->delimited) continue;
    std::memmove(&bytes[kept], field->value.data(), field->value.size());
    kept += field->value.size();
  }
  bytes.resize(kept);
  return true;
}

}  // namespace shardwright
