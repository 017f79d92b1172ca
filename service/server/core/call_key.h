#pragma once

#include <string>

namespace google::protobuf {
class Descriptor;
}

namespace shardwright {

// Sorts the entries of each map in `request`, which encoders write in any order, and returns a
// digest of the result and its type. The meaning stays the same, and so does any damage.
std::string CallKey(const google::protobuf::Descriptor& type, std::string& request);

}  // namespace shardwright
