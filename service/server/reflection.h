// gRPC's reflection.
#pragma once

#include <google/protobuf/descriptor.h>

#include <vector>

#include "foreign/grpc/reflection.pb.h"

namespace shardwright {

grpc::reflection::v1::ServerReflectionResponse Reflect(
    const grpc::reflection::v1::ServerReflectionRequest& request,
    const std::vector<const google::protobuf::ServiceDescriptor*>& services);

}  // namespace shardwright
