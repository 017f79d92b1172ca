#pragma once

#include <string>

namespace shardwright {

// The service's protos as a serialized FileDescriptorSet, each file after those that it imports. A
// client can build its message classes from this, and so needs no generated code.
std::string Protoset();

}  // namespace shardwright
