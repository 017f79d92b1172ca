// A plan's parameters in the terms of JAX and of PyTorch. Where those cannot state a layout, the
// nearest one is given, with a warning.
#pragma once

#include "absl/status/statusor.h"
#include "shardwright/v1/export.pb.h"

namespace shardwright {

absl::StatusOr<v1::JaxShardings> ToJax(const v1::Plan& plan);
absl::StatusOr<v1::TorchPlacements> ToTorch(const v1::Plan& plan);

}  // namespace shardwright
