// The fields that people give as flags, keys of a batch's job or keywords. See flag.proto.
#pragma once

#include <google/protobuf/descriptor.h>

#include <string>
#include <vector>

#include "shardwright/v1/flag.pb.h"

namespace shardwright {

struct FlagField {
  const google::protobuf::FieldDescriptor& field;
  const v1::Flag& flag;
  std::string name;  // As in "time-limit".
  bool is_switch;
  bool repeatable;  // It is given once for each item.
};

std::vector<FlagField> FlagFields(const google::protobuf::Descriptor& message);

}  // namespace shardwright
