#include "formats/proto/flags.h"

#include "absl/strings/str_replace.h"

namespace shardwright {

std::vector<FlagField> FlagFields(const google::protobuf::Descriptor& message) {
  std::vector<FlagField> fields;
  for (int i = 0; i < message.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *message.field(i);
    if (!field.options().HasExtension(v1::flag)) continue;
    const v1::Flag& flag = field.options().GetExtension(v1::flag);
    const bool joined =
        flag.syntax() == v1::Flag::SYNTAX_MESH || flag.syntax() == v1::Flag::SYNTAX_LIST;
    fields.push_back({
        .field = field,
        .flag = flag,
        .name = flag.name().empty() ? absl::StrReplaceAll(field.name(), {{"_", "-"}}) : flag.name(),
        .is_switch = field.type() == google::protobuf::FieldDescriptor::TYPE_BOOL,
        .repeatable = field.is_repeated() && !joined,
    });
  }
  return fields;
}

}  // namespace shardwright
