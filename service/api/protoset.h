#pragma once

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

namespace shardwright {

// The file and all that it imports, each after its own imports. A client can build its message
// classes from this, and so needs no generated code.
google::protobuf::FileDescriptorSet Protoset(const google::protobuf::FileDescriptor& file);

}  // namespace shardwright
