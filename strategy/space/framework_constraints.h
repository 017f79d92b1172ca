// What the annotations of another framework can say of a plan. The exports warn of the rest, and
// the search can keep to it.
#pragma once

#include <string_view>

#include "costmodel/step/sharding.h"
#include "strategy/space/layout_spec.h"
#include "strategy/space/meshes.h"

namespace shardwright {

enum class TargetFramework : uint8_t { kAny, kPaddle, kMindSpore, kOnnx };

// In any letter case. No text is kAny.
absl::StatusOr<TargetFramework> ParseFramework(std::string_view text);
std::string_view FrameworkName(TargetFramework framework);  // "MindSpore"

enum class Inexpressible : uint8_t { kInnerFactor, kPartialInput, kUnevenSplit, kNestedAxes };

struct ExpressibleLayout {
  Layout layout;                      // The nearest, without the difference of I and R.
  std::optional<Inexpressible> lost;  // Why that is another, if it is.
};

// `layout` must be normalized. Where partial sums cannot be expressed, an operator reduces its
// `result` itself, so that one is given as whole with no loss.
ExpressibleLayout NearestExpressible(TargetFramework framework, const Layout& layout,
                                     const Shape& shape, const Mesh& mesh, bool result);

// Whether MindSpore's operator of this type can have a split row whose statistics it needs.
bool MindSporeSplitsStatistics(std::string_view type);

// Of a strategy, or a parameter's layout, on the searched mesh.
bool CanExpress(TargetFramework framework, const Model& model, OpId op, const Strategy& strategy,
                const MeshChoice& mesh);
bool CanStore(TargetFramework framework, const Shape& shape, const Layout& layout,
              const MeshChoice& mesh);

bool CanExpress(TargetFramework framework, const Model& model, const Sharding& sharding);

// With the choices that the framework lacks switched off. One that is fixed otherwise is an error.
absl::StatusOr<Choices> ChoicesWithin(TargetFramework framework, Choices fixed);

}  // namespace shardwright
