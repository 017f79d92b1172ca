#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "formats/report/causes.h"
#include "formats/report/owners.h"
#include "formats/report/report.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

constexpr double kRounding = 1e-9;  // Of a step.

struct Decision {
  std::string part, text;
};

struct Breakdown {
  std::map<std::string, double> seconds;  // By part.
  // By name, and whether that is a parameter's.
  std::map<std::pair<std::string, bool>, Decision> decisions;
};

// A plan knows what communication adds to its step in all. That goes first to the collectives that
// stop computation, and what is left to those that run beside it.
void AddCommunication(const v1::Plan& plan, std::map<std::string, double>& parts) {
  const auto ranks = static_cast<double>(Ranks(plan));
  const bool hides_dispatch = SettingsInForce(plan).overlap.ep;
  const std::vector<std::string_view> causes = CausesOfCollectives(plan);
  double left = plan.cost().exposed_communication_seconds();
  for (const bool beside : {false, true}) {
    std::map<std::string, double> own;
    double all = 0;
    for (int i = 0; i < plan.collectives_size(); ++i) {
      const v1::Collective& each = plan.collectives(i);
      if ((each.background() || (hides_dispatch && causes[i] == kExpertDispatch)) != beside) {
        continue;
      }
      own[std::string(causes[i])] += each.seconds() / ranks;
      all += each.seconds() / ranks;
    }
    const double share = all > 0 ? std::clamp(left / all, 0.0, 1.0) : 0;
    for (const auto& [cause, seconds] : own) parts[cause] += share * seconds;
    left -= share * all;
  }
  parts["(other transfers, and uneven stages' communication)"] += left;
}

Breakdown BreakdownOf(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const double calls = static_cast<double>(plan.micro_batches()) / static_cast<double>(Ranks(plan));
  const std::vector<Owned> owned = Owners(plan);
  Breakdown breakdown;
  double compute_left = cost.compute_seconds() - cost.host_seconds();
  for (int i = 0; i < plan.operators_size(); ++i) {
    const v1::Operator& op = plan.operators(i);
    if (op.view()) continue;
    const std::string part = LayerName(op.name()).Pattern();
    breakdown.seconds[part] += op.compute_seconds() * calls;
    breakdown.seconds["(recomputation)"] += op.recompute_seconds() * calls;
    compute_left -= (op.compute_seconds() + op.recompute_seconds()) * calls;
    breakdown.decisions[{op.name(), false}] = {part, FormatOperands(op)};
    for (const v1::Parameter* each : owned[i].parameters) {
      const std::string per_step = PerStepWorkOf(*each);
      breakdown.decisions[{each->name(), true}] = {
          part, absl::StrCat(each->layout(), per_step.empty() ? "" : ", ", per_step)};
    }
  }
  AddCommunication(plan, breakdown.seconds);
  breakdown.seconds["(pipeline bubbles)"] += cost.bubble_seconds();
  breakdown.seconds["(waiting for the host)"] += cost.host_seconds();
  breakdown.seconds["(optimizer, copies and uneven stages)"] += compute_left;
  return breakdown;
}

std::vector<std::pair<std::string, std::string>> SettingsOf(const v1::Plan& plan) {
  const v1::JobOptions& options = plan.options();
  const auto or_else = [](const std::string& text, const char* none) {
    return text.empty() ? none : text;
  };
  const Execution execution = SettingsInForce(plan);
  const std::string offload =
      Choices{.offload = GivenSettings(plan).offload.value_or(0)}.ToString();
  const bool of_config = plan.has_source() && !plan.has_capture();
  std::string links;
  for (const v1::Level& level : ClusterInUse(plan).levels()) {
    if (level.size() == 1) continue;
    absl::StrAppend(&links, links.empty() ? "" : ", ", level.name(), " ",
                    level.gigabytes_per_second(), " GB/s");
  }
  const std::string groups = absl::StrJoin(
      plan.allocation().groups(), "; ",
      [&](std::string* out, const auto& group) { out->append(DescribeGroup(plan, group)); });
  return {{"model", plan.model_name()},
          {"cluster", plan.cluster().name()},
          {"idle devices", absl::StrCat(plan.allocation().idle_devices())},
          {"groups of devices", or_else(groups, "none")},
          {"links", or_else(links, "none")},
          {"nodes in an NVLink domain", absl::StrCat(NodesInDomain(ClusterInUse(plan)))},
          {"memory limit", Bytes(plan.cost().memory_limit_bytes())},
          {"runtime", plan.runtime().name()},
          {"batch", absl::StrCat(plan.batch())},
          {"sequence", absl::StrCat(options.seq())},
          {"dtype", or_else(options.dtype(), of_config ? "bf16" : "the model's")},
          {"gradients' type", or_else(options.grad_dtype(), "the runtime's")},
          {"moments' type", or_else(options.optimizer_state(), "fp32")},
          {"expert imbalance", absl::StrCat(std::max(options.expert_imbalance(), 1.0))},
          {"mode", options.inference() ? "inference"
                                       : "training with " + OptimizerName(options.optimizer())},
          {"feed", or_else(options.feed(), "rows")},
          {"fine-tuning", or_else(DescribeFineTuning(options), "none")},
          {"multi-token prediction", absl::StrCat(options.mtp())},
          {"overlap", DescribeOverlap(execution.overlap)},
          {"offload", or_else(DescribeOffload(plan), offload.c_str() + offload.find('=') + 1)},
          {"bucket", plan.has_bucket_bytes() ? Bytes(plan.bucket_bytes()) : "the runtime's"},
          {"prefetch", absl::StrCat(plan.has_prefetch() ? plan.prefetch() : 1)},
          {"compile", execution.compile ? "on" : "off"},
          {"CUDA graphs", execution.cuda_graphs ? "on" : "off"},
          {"fused loss", execution.linear_loss ? "on" : "off"},
          {"attention", plan.plain_attention() ? "plain" : "flash"},
          {"mesh", FormatMesh(plan.mesh())},
          {"pipeline stages", absl::StrCat(std::max(plan.pipeline().stages_size(), 1))},
          {"schedule", plan.has_pipeline() ? DescribeSchedule(plan) : "none"},
          {"micro-batches", absl::StrCat(plan.micro_batches())},
          {"recomputation", or_else(DescribeRecomputation(plan), "none")}};
}

void Fill(v1::Difference::Change& change, const std::string& name, const std::string& before,
          const std::string& after, int count) {
  change.set_name(name);
  change.set_before(before);
  change.set_after(after);
  change.set_count(count);
}

}  // namespace

v1::Difference Compare(const v1::Plan& before, const v1::Plan& after) {
  v1::Difference difference;
  *difference.mutable_before() = before.cost();
  *difference.mutable_after() = after.cost();
  const auto old_settings = SettingsOf(before);
  const auto new_settings = SettingsOf(after);
  for (size_t i = 0; i < old_settings.size(); ++i) {
    const auto& [name, text] = old_settings[i];
    if (text == new_settings[i].second) continue;
    Fill(*difference.add_settings(), name, text, new_settings[i].second, 1);
  }

  Breakdown old = BreakdownOf(before);
  Breakdown now = BreakdownOf(after);
  for (const auto& [key, own] : old.decisions) now.decisions.insert({key, {own.part, "absent"}});
  for (const auto& [key, own] : now.decisions) old.decisions.insert({key, {own.part, "absent"}});
  std::map<std::array<std::string, 4>, int> changes;
  for (const auto& [key, own] : now.decisions) {
    const std::string& was = old.decisions.at(key).text;
    if (was != own.text) ++changes[{own.part, LayerName(key.first).Pattern(), was, own.text}];
  }
  std::map<std::string, v1::Difference::Part> parts;
  for (const auto& [name, seconds] : old.seconds) parts[name].set_before_seconds(seconds);
  for (const auto& [name, seconds] : now.seconds) parts[name].set_after_seconds(seconds);
  for (const auto& [key, count] : changes) {
    Fill(*parts[key[0]].add_changes(), key[1], key[2], key[3], count);
  }
  const auto size = [](const v1::Difference::Part& part) {
    return std::abs(part.after_seconds() - part.before_seconds());
  };
  for (auto& [name, part] : parts) {
    part.set_name(name);
    if (size(part) <= kRounding * before.cost().step_seconds()) {
      part.set_after_seconds(part.before_seconds());
    }
    *difference.add_parts() = std::move(part);
  }
  std::stable_sort(difference.mutable_parts()->pointer_begin(),
                   difference.mutable_parts()->pointer_end(),
                   [&](const auto* a, const auto* b) { return size(*a) > size(*b); });
  return difference;
}

}  // namespace shardwright
