// The values that a flag takes, where they are a closed list.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace google::protobuf {
class EnumDescriptor;
}

namespace shardwright {

// `flag` is such as "--dtype". Empty if its values are no closed list.
std::vector<std::string> ChoicesOf(std::string_view flag);

// OPTIMIZER_SGD is written sgd. Without the first value, which ends in UNSPECIFIED.
std::vector<std::string> ChoicesOf(const google::protobuf::EnumDescriptor& type);

std::vector<std::string> DeviceNames();

}  // namespace shardwright
