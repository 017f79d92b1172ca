#include "formats/report/owners.h"

#include "absl/container/flat_hash_map.h"
#include "formats/text/plan_terms.h"

namespace shardwright {

std::vector<Owned> Owners(const v1::Plan& plan) {
  absl::flat_hash_map<std::string_view, std::string_view> viewed;
  absl::flat_hash_map<std::string_view, int> owner;
  const auto base = [&](std::string_view tensor) {
    const auto found = viewed.find(tensor);
    return found == viewed.end() ? tensor : found->second;
  };
  for (int i = 0; i < plan.operators_size(); ++i) {
    const v1::Operator& op = plan.operators(i);
    if (op.view()) {
      const std::string_view source = base(op.inputs(0).tensor());
      viewed[op.outputs(0).tensor()] = source;
      continue;
    }
    for (const v1::TensorLayout& input : op.inputs()) owner.try_emplace(base(input.tensor()), i);
    for (const v1::TensorLayout& output : op.outputs()) owner[output.tensor()] = i;
  }
  std::vector<Owned> owned(plan.operators_size() + 1);
  const auto of = [&](std::string_view tensor) -> Owned& {
    const auto found = owner.find(base(tensor));
    return found == owner.end() ? owned.back() : owned[found->second];
  };
  for (const v1::Parameter* each : WeightsOf(plan)) of(each->name()).parameters.push_back(each);
  for (const v1::Collective& each : plan.collectives()) {
    of(each.tensor()).collectives.push_back(&each);
  }
  return owned;
}

}  // namespace shardwright
