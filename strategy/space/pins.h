// Layouts that the user has fixed. A pin on a parameter fixes how it is stored; on an operator, how
// it leaves its first result; on a view, how the readers of that view take it.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/name_pattern.h"
#include "costmodel/step/sharding.h"
#include "graph/layout_text.h"
#include "strategy/space/framework_constraints.h"
#include "strategy/space/meshes.h"

namespace shardwright {

// Says that an operand, translated for the tensor `as`, must match a pin.
struct Constraint {
  int pin;
  int operand;  // Of an operator; or which output of the graph.
  TensorId tensor, as;
};

// Bad input: pins or fixed choices that no plan satisfies.
// The message is `subject`, " cannot hold" and `rest`.
absl::Status Unsatisfiable(std::string_view subject, std::string_view rest);
bool IsUnsatisfiable(const absl::Status& status);

class Pins {
 public:
  Pins() = default;
  // Each text is GLOB=LAYOUT. One that matches nothing is an error.
  static absl::StatusOr<Pins> Resolve(const Model& model, const std::vector<std::string>& texts,
                                      TargetFramework framework = TargetFramework::kAny);

  // Every operator and parameter is also held to what this can express.
  TargetFramework framework() const { return framework_; }

  // The number of mesh axes that the pins speak of, or 0 if any will do.
  int rank() const { return rank_; }

  // The number of operators stands for the graph's outputs.
  const std::vector<Constraint>& OnOp(OpId op) const { return Lookup(on_op_, op); }
  const std::vector<Constraint>& OnParameter(TensorId t) const { return Lookup(on_parameter_, t); }

  // `layout` is that of `constraint.tensor` on the searched mesh.
  bool Allows(const Model& model, const Constraint& constraint, const Layout& layout,
              const MeshChoice& mesh) const;
  bool HoldIn(const Model& model, const Sharding& sharding) const;

  // The error for constraints that nothing satisfies.
  absl::Status CannotHold(const Model& model, const std::vector<Constraint>& constraints,
                          const std::string& subject, const Mesh& mesh) const;

 private:
  using Constraints = absl::flat_hash_map<int, std::vector<Constraint>>;
  const std::vector<Constraint>& Lookup(const Constraints& all, int key) const;
  void Attach(const Model& model, const NamePattern& named);

  std::vector<std::string> texts_;
  std::vector<LayoutPattern> patterns_;
  Constraints on_op_, on_parameter_;
  std::vector<Constraint> none_;
  int rank_ = 0;
  TargetFramework framework_ = TargetFramework::kAny;
};

}  // namespace shardwright
