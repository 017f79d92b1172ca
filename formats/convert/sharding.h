#pragma once

#include "costmodel/sharding.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

absl::StatusOr<Mesh> MeshFromProto(const v1::Mesh& proto, int64_t devices);

// The decisions of a saved plan, for `model` on `devices` devices. A plan for another model, or one
// whose layouts no strategy has, is an error that names the difference.
absl::StatusOr<Sharding> ShardingFromProto(const Model& model, const v1::Plan& plan,
                                           int64_t devices);

}  // namespace shardwright
