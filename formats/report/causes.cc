#include "formats/report/causes.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "formats/text/plan_terms.h"

namespace shardwright {
namespace {

class CauseFinder {
 public:
  explicit CauseFinder(const v1::Plan& plan) : plan_(plan) {
    for (const v1::Parameter* each : WeightsOf(plan)) weights_.insert(each->name());
    for (const v1::Operator& op : plan.operators()) {
      if (op.view()) {
        const std::string_view source = Base(op.inputs(0).tensor());
        viewed_[op.outputs(0).tensor()] = source;
      } else if (op.type() == "experts") {
        AddExperts(op);
      } else if (op.type() != "embedding" && !op.outputs().empty()) {
        AddProduct(op);
      }
    }
  }

  std::string_view Of(const v1::Collective& collective) const {
    const auto& axes = collective.axes();
    const bool in_pipeline =
        plan_.has_pipeline() && std::ranges::count(axes, plan_.pipeline().axis()) > 0;
    const bool sends = collective.kind() == v1::Collective::KIND_SEND_RECV;
    if (weights_.contains(Base(collective.tensor()))) {
      const bool gathers = collective.kind() == v1::Collective::KIND_ALL_GATHER ||
                           (collective.phase() == v1::PHASE_FORWARD && !in_pipeline);
      return gathers ? "(weight gathers)" : "(gradient sums)";
    }
    if (sends && in_pipeline) return "(pipeline sends)";
    if (const auto found = expert_axes_.find(Base(collective.tensor()));
        found != expert_axes_.end()) {
      const auto splits = [&](const std::string& axis) { return found->second.contains(axis); };
      // Where the same axes split the layer before, only an all-to-all is the experts' own.
      if (std::ranges::any_of(axes, splits) &&
          (collective.kind() == v1::Collective::KIND_ALL_TO_ALL || !Any(axes, kTensor))) {
        return kExpertDispatch;
      }
    }
    if (sends || (Any(axes, kContext) && !Any(axes, kData) && !Any(axes, kTensor))) {
      return "(context-parallel exchange)";
    }
    const bool of_experts =
        std::ranges::any_of(axes, [&](const auto& axis) { return within_experts_.contains(axis); });
    if (Any(axes, kTensor) || (of_experts && !collective.statistics())) {
      return "(tensor-parallel sums and gathers)";
    }
    return collective.statistics() ? "(sums over the batch)" : "(other resharding)";
  }

 private:
  enum Role : uint8_t { kData, kContext, kTensor };

  static std::vector<std::string_view> AxesOf(const v1::TensorLayout& tensor, int dim) {
    return absl::StrSplit(tensor.tensor_map(dim), '*', absl::SkipEmpty());
  }

  std::string_view Base(std::string_view tensor) const {
    const auto found = viewed_.find(tensor);
    return found == viewed_.end() ? tensor : found->second;
  }

  void AddExperts(const v1::Operator& op) {
    const v1::TensorLayout& weight = op.inputs(1);
    for (int dim = 0; dim < weight.tensor_map_size(); ++dim) {
      for (const std::string_view axis : AxesOf(weight, dim)) {
        if (dim > 0) {
          within_experts_.insert(axis);
          continue;
        }
        for (const auto* operands : {&op.inputs(), &op.outputs()}) {
          for (const v1::TensorLayout& each : *operands) {
            expert_axes_[Base(each.tensor())].insert(axis);
          }
        }
      }
    }
  }

  // Each matrix votes, by its size, for what an axis does to its product.
  void AddProduct(const v1::Operator& op) {
    const v1::TensorLayout& result = op.outputs(0);
    for (const v1::TensorLayout& weight : op.inputs()) {
      if (weight.shape_size() < 2 || !weights_.contains(Base(weight.tensor()))) continue;
      double size = 1;
      for (const int64_t each : weight.shape()) size *= static_cast<double>(each);
      absl::flat_hash_map<std::string_view, Role> roles;
      for (int dim = 0; dim < result.tensor_map_size(); ++dim) {
        for (const std::string_view axis : AxesOf(result, dim)) {
          roles[axis] = dim == 0 ? kData : kContext;
        }
      }
      for (int dim = 0; dim < weight.tensor_map_size(); ++dim) {
        for (const std::string_view axis : AxesOf(weight, dim)) roles[axis] = kTensor;
      }
      for (const auto& [axis, role] : roles) votes_[axis][role] += size;
    }
  }

  bool Any(const google::protobuf::RepeatedPtrField<std::string>& axes, Role role) const {
    return std::ranges::any_of(axes, [&](const std::string& axis) {
      const auto found = votes_.find(axis);
      return found != votes_.end() &&
             std::ranges::max_element(found->second) - found->second.begin() == role;
    });
  }

  const v1::Plan& plan_;
  absl::flat_hash_set<std::string_view> weights_, within_experts_;
  absl::flat_hash_map<std::string_view, std::string_view> viewed_;
  // By the tensors that experts read or write, the axes over which those experts are spread.
  absl::flat_hash_map<std::string_view, absl::flat_hash_set<std::string_view>> expert_axes_;
  absl::flat_hash_map<std::string_view, std::array<double, 3>> votes_;
};

}  // namespace

std::vector<std::string_view> CausesOfCollectives(const v1::Plan& plan) {
  const CauseFinder finder(plan);
  std::vector<std::string_view> causes;
  causes.reserve(plan.collectives_size());
  for (const v1::Collective& each : plan.collectives()) causes.push_back(finder.Of(each));
  return causes;
}

}  // namespace shardwright
