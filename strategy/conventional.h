// The layouts that people write by hand, built as their frameworks would, with no search.
#pragma once

#include "costmodel/sharding.h"
#include "strategy/layout_spec.h"

namespace shardwright {

Sharding ConventionalSharding(const Model& model, const LayoutSpec& spec);

// One warning for each mesh axis on which a matrix product leaves some devices with nothing to do,
// as 16 ways do to 8 heads.
Warnings WarnOfIdleDevices(const Model& model, const Sharding& sharding);

}  // namespace shardwright
