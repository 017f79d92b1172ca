#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message.h>

#include <algorithm>
#include <memory>

#include "base/text.h"
#include "tests/fuzz/mutator.h"

namespace shardwright::fuzz {
namespace {

namespace pb = google::protobuf;

// In place of an index into a list.
constexpr int kSingle = -1;
constexpr int kAppend = -2;

int CountOf(const pb::Message& message, const pb::FieldDescriptor& field) {
  const pb::Reflection& in = *message.GetReflection();
  return field.is_repeated() ? in.FieldSize(message, &field) : in.HasField(message, &field) ? 1 : 0;
}

// The order of a map's entries differs from one process to the next.
void SortMap(pb::Message& message, const pb::FieldDescriptor& field) {
  const pb::Reflection& in = *message.GetReflection();
  const auto key = [&](int i) {
    const pb::Message& entry = in.GetRepeatedMessage(message, &field, i);
    return entry.GetReflection()->GetString(entry, entry.GetDescriptor()->map_key());
  };
  for (int i = 1; i < CountOf(message, field); ++i) {
    for (int j = i; j > 0 && key(j) < key(j - 1); --j) in.SwapElements(&message, &field, j, j - 1);
  }
}

}  // namespace

std::string Encode(const pb::Message& message) {
  std::string bytes;
  {
    pb::io::StringOutputStream sink(&bytes);
    pb::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    std::ignore = message.SerializePartialToCodedStream(&stream);
  }
  return bytes;
}

void Mutator::ChangeEncoded(const Message& kind, std::string& bytes) {
  const std::unique_ptr<Message> message(kind.New());
  if (OneIn(16) || !message->ParsePartialFromString(bytes)) return ChangeBytes(bytes);
  Survey(*message);
  do {
    ChangeWithin(*message);
  } while (OneIn(4));
  bytes = Encode(*message);
}

void Mutator::Survey(Message& message) {
  const pb::Reflection& in = *message.GetReflection();
  std::vector<const Field*> fields;
  in.ListFields(message, &fields);
  for (const Field* field : fields) {
    if (field->is_map()) SortMap(message, *field);
    const bool list = field->is_repeated();
    for (int i = 0; i < CountOf(message, *field); ++i) {
      if (field->cpp_type() == Field::CPPTYPE_MESSAGE) {
        Survey(list ? *in.MutableRepeatedMessage(&message, field, i)
                    : *in.MutableMessage(&message, field));
      } else if (field->cpp_type() == Field::CPPTYPE_STRING) {
        own_texts_.push_back(list ? in.GetRepeatedString(message, field, i)
                                  : in.GetString(message, field));
      }
    }
  }
}

// Mostly one that is set, and of those mostly one that holds messages.
const Mutator::Field& Mutator::PickField(const Message& message) {
  const pb::Descriptor& type = *message.GetDescriptor();
  std::vector<const Field*> lots;
  for (int i = 0; i < type.field_count(); ++i) {
    const Field* field = type.field(i);
    const int count = std::min(CountOf(message, *field), 3);
    lots.insert(lots.end(), field->message_type() == nullptr ? count : 2 * count, field);
  }
  if (!lots.empty() && !OneIn(6)) return *OneOf(lots);
  return *type.field(static_cast<int>(Below(type.field_count())));
}

void Mutator::ChangeWithin(Message& message) {
  if (message.GetDescriptor()->field_count() == 0) return;
  const pb::Reflection& in = *message.GetReflection();
  const Field& field = PickField(message);
  const int count = CountOf(message, field);
  if (count > 0 && OneIn(30)) return in.ClearField(&message, &field);
  if (!field.is_repeated()) return ChangeValue(message, field, kSingle);
  if (count == 0 || OneIn(field.is_map() ? 3 : 10)) return ChangeValue(message, field, kAppend);
  const int index = static_cast<int>(Below(count));
  if (!OneIn(8)) return ChangeValue(message, field, index);
  const bool remove = OneIn(2);
  for (int i = index; i + 1 < count; ++i) in.SwapElements(&message, &field, i, i + 1);
  if (remove) in.RemoveLast(&message, &field);
}

std::string Mutator::TextFor(std::string old, const Field& field) {
  const size_t way = Below(old.empty() ? 2 : 3);
  if (way == 0 && !own_texts_.empty()) {
    old = OneOf(own_texts_);
  } else if (way == 1) {
    old = WordNear(old.empty() && !own_texts_.empty() ? OneOf(own_texts_) : old);
  } else {
    ChangeText(old);
  }
  // Protobuf would refuse the whole message for a string that is not UTF-8.
  const bool ascii = std::ranges::all_of(old, [](unsigned char c) { return c < 0x80; });
  return ascii || field.type() == Field::TYPE_BYTES ? old : Printable(old);
}

void Mutator::ChangeValue(Message& message, const Field& field, int index) {
  const pb::Reflection& in = *message.GetReflection();
  // Reflection has other methods for each type.
#define SW_CHANGE(Type, Value, ValueFor)                                                         \
  if (index == kSingle) {                                                                        \
    in.Set##Type(&message, &field, static_cast<Value>(ValueFor(in.Get##Type(message, &field)))); \
  } else if (index == kAppend) {                                                                 \
    in.Add##Type(&message, &field, static_cast<Value>(ValueFor({})));                            \
  } else {                                                                                       \
    in.SetRepeated##Type(                                                                        \
        &message, &field, index,                                                                 \
        static_cast<Value>(ValueFor(in.GetRepeated##Type(message, &field, index))));             \
  }                                                                                              \
  return
  const auto unsigned_for = [&](uint64_t old) { return WholeFor(static_cast<int64_t>(old)); };
  const auto text_for = [&](std::string old) { return TextFor(std::move(old), field); };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      SW_CHANGE(Int32, int32_t, WholeFor);
    case Field::CPPTYPE_INT64:
      SW_CHANGE(Int64, int64_t, WholeFor);
    case Field::CPPTYPE_UINT32:
      SW_CHANGE(UInt32, uint32_t, WholeFor);
    case Field::CPPTYPE_UINT64:
      SW_CHANGE(UInt64, uint64_t, unsigned_for);
    case Field::CPPTYPE_DOUBLE:
      SW_CHANGE(Double, double, RealFor);
    case Field::CPPTYPE_FLOAT:
      SW_CHANGE(Float, float, RealFor);
    case Field::CPPTYPE_BOOL:
      SW_CHANGE(Bool, bool, std::logical_not<bool>());
    case Field::CPPTYPE_ENUM:
      SW_CHANGE(EnumValue, int, WholeFor);
    case Field::CPPTYPE_STRING:
      SW_CHANGE(String, std::string, text_for);
    case Field::CPPTYPE_MESSAGE:
      break;
  }
#undef SW_CHANGE
  if (index == kSingle) return ChangeWithin(*in.MutableMessage(&message, &field));
  if (index != kAppend) return ChangeWithin(*in.MutableRepeatedMessage(&message, &field, index));
  const int count = CountOf(message, field);
  Message& added = *in.AddMessage(&message, &field);
  if (count > 0) {
    added.CopyFrom(in.GetRepeatedMessage(message, &field, static_cast<int>(Below(count))));
  }
  if (field.is_map()) ChangeValue(added, *added.GetDescriptor()->map_key(), kSingle);
  ChangeWithin(added);
}

}  // namespace shardwright::fuzz
