#include "formats/text/plan_summary.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

constexpr size_t kMostRows = 48;

std::string Bytes(int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); }

// "KIND_ALL_REDUCE" as "all-reduce".
std::string Plain(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(name.substr(name.find('_') + 1)), {{"_", "-"}});
}

std::string Brackets(const google::protobuf::RepeatedField<int64_t>& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string Section(std::string_view title, std::vector<TextRow> rows,
                    std::string_view alignment = "") {
  if (rows.empty()) return "";
  const size_t hidden = rows.size() - std::min(rows.size(), kMostRows);
  rows.resize(rows.size() - hidden);
  return absl::StrCat(
      "\n", title, "\n", FormatTable(rows, alignment),
      hidden > 0 ? absl::StrCat("  ... and ", hidden, " more; --json has them all\n") : "");
}

std::vector<std::pair<std::string, int64_t>> Kinds(const v1::Memory& memory) {
  return {{"parameters", memory.parameter_bytes()},
          {"gradients", memory.gradient_bytes()},
          {"optimizer state", memory.optimizer_state_bytes()},
          {"saved activations", memory.activation_bytes()},
          {"gathered weights", memory.gathered_weight_bytes()},
          {"short-lived tensors", memory.temporary_bytes()}};
}

std::string MemorySection(const v1::Cost& cost) {
  std::vector<TextRow> rows;
  for (const auto& [kind, bytes] : Kinds(cost.memory())) rows.push_back({kind, Bytes(bytes)});
  const std::string when = cost.peak_operator().empty()
                               ? "the end of the forward pass"
                               : absl::StrCat(Printable(cost.peak_operator()), ", ",
                                              Plain(v1::Phase_Name(cost.peak_phase())));
  return Section(absl::StrCat("Memory of a device at its peak (", when, ")"), rows, "lr");
}

std::string Verdict(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const bool fits = cost.peak_memory_bytes() <= cost.memory_limit_bytes();
  std::vector<TextRow> rows = {
      {"mesh", FormatMesh(plan.mesh())},
      {"step time", absl::StrCat(FormatSeconds(cost.step_seconds()), " predicted: compute ",
                                 FormatSeconds(cost.compute_seconds()), ", communication ",
                                 FormatSeconds(cost.communication_seconds()))},
      {"peak memory",
       absl::StrCat(Bytes(cost.peak_memory_bytes()), " of ", Bytes(cost.memory_limit_bytes()),
                    fits ? "" : ": DOES NOT FIT")}};
  const v1::Search& search = plan.search();
  if (search.has_objective_seconds()) {
    const double gap = search.objective_seconds() > 0
                           ? 1 - search.lower_bound_seconds() / search.objective_seconds()
                           : 0;
    rows.push_back(
        {"lower bound", absl::StrFormat("%s (gap %.2f%%), over %d mesh%s searched in %.1f s",
                                        FormatSeconds(search.lower_bound_seconds()), 100 * gap,
                                        search.meshes_size(), search.meshes_size() == 1 ? "" : "es",
                                        search.wall_seconds())});
  }
  rows.push_back({"status", Plain(v1::Plan::Status_Name(plan.status()))});
  return FormatTable(rows);
}

std::string BaselineSection(const v1::Plan& plan) {
  std::vector<TextRow> rows;
  for (const v1::Baseline& baseline : plan.baselines()) {
    const double ratio =
        plan.cost().step_seconds() > 0 ? baseline.step_seconds() / plan.cost().step_seconds() : 1;
    rows.push_back(
        {baseline.name(), baseline.layout(), FormatSeconds(baseline.step_seconds()),
         Bytes(baseline.peak_memory_bytes()),
         baseline.fits() ? absl::StrFormat("%.3f x this plan's time", ratio) : "does not fit"});
  }
  return Section("Baselines, under the same cost model", rows, "llrr");
}

std::string CollectiveSection(const v1::Plan& plan) {
  struct Total {
    double calls = 0, bytes = 0, seconds = 0;
  };
  std::map<TextRow, Total> totals;
  for (const v1::Collective& each : plan.collectives()) {
    Total& total = totals[{Plain(v1::Collective::Kind_Name(each.kind())),
                           absl::StrJoin(each.axes(), ","), Plain(v1::Phase_Name(each.phase()))}];
    total.calls += each.count();
    total.bytes += static_cast<double>(each.bytes()) * each.count();
    total.seconds += each.seconds();
  }
  std::vector<std::pair<TextRow, Total>> sorted(totals.begin(), totals.end());
  std::ranges::stable_sort(sorted, std::greater(),
                           [](const auto& entry) { return entry.second.seconds; });
  std::vector<TextRow> rows;
  for (auto& [row, total] : sorted) {
    row.insert(row.end(), {FormatCount(total.calls) + (total.calls == 1 ? " call " : " calls"),
                           FormatBytes(total.bytes), FormatSeconds(total.seconds)});
    rows.push_back(row);
  }
  return Section("Collectives in a step", rows, "lllrrr");
}

std::string LayoutSections(const v1::Plan& plan) {
  std::vector<TextRow> parameters;
  for (const v1::Parameter& each : plan.parameters()) {
    parameters.push_back(
        {each.name(), each.layout(), Brackets(each.shape()) + " -> " + Brackets(each.local_shape()),
         each.has_optimizer_layout() ? "optimizer " + each.optimizer_layout() : ""});
  }
  std::vector<TextRow> operators;
  for (const v1::Operator& each : plan.operators()) {
    if (!each.view()) operators.push_back({each.name(), each.type(), FormatOperands(each)});
  }
  return absl::StrCat(
      "\nA layout has one entry for each mesh axis: S(d) splits dimension d, I and R replicate "
      "(under R\n"
      "the gradient is a partial sum), and P is a partial sum. * is gathered again for backward.\n",
      Section("Parameters", FoldLayers(parameters)), Section("Operators", FoldLayers(operators)));
}

}  // namespace

std::string FormatMesh(const v1::Mesh& mesh) {
  return absl::StrJoin(mesh.axes(), ", ", [](std::string* out, const v1::Mesh::Axis& axis) {
    absl::StrAppend(out, axis.name(), "=", axis.size());
  });
}

std::string SummarizePlan(const v1::Plan& plan) {
  const v1::JobOptions& options = plan.options();
  std::string title =
      absl::StrCat("Plan for ", plan.model_name().empty() ? "the model" : plan.model_name(), " on ",
                   plan.cluster().name());
  if (options.batch() > 0) absl::StrAppend(&title, ", batch ", options.batch());
  if (options.seq() > 0) absl::StrAppend(&title, ", sequence ", options.seq());
  if (options.inference()) title += ", inference";
  return absl::StrCat(Printable(title), "\n", Verdict(plan), BaselineSection(plan),
                      MemorySection(plan.cost()), CollectiveSection(plan), LayoutSections(plan));
}

std::string ExplainNoFit(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const v1::Memory& memory = cost.memory();
  const auto peak = static_cast<double>(cost.peak_memory_bytes());
  const auto limit = static_cast<double>(cost.memory_limit_bytes());
  const double state = static_cast<double>(memory.parameter_bytes()) +
                       static_cast<double>(memory.gradient_bytes()) +
                       static_cast<double>(memory.optimizer_state_bytes()) +
                       static_cast<double>(memory.gathered_weight_bytes());
  std::vector<TextRow> help = {
      {absl::StrFormat("more devices: about %.1f times as many, if all of it divides",
                       std::ceil(10 * peak / limit) / 10)}};
  if (state < limit) {
    help.push_back({absl::StrFormat(
        "a smaller --batch or --seq: activations must shrink to %.0f%% of their size",
        std::floor(100 * (limit - state) / (peak - state)))});
  }
  if (plan.options().optimizer() != v1::OPTIMIZER_SGD && memory.optimizer_state_bytes() > 0) {
    help.push_back({"--optimizer sgd, which keeps no moments"});
  }
  if (std::ranges::any_of(plan.parameters(),
                          [](const v1::Parameter& p) { return p.dtype() == "f32"; })) {
    help.push_back({"--dtype bf16, which halves activations"});
  }
  help.push_back({absl::StrCat("devices with more memory, or --memory ", cost.peak_memory_bytes(),
                               " if yours have it")});
  return absl::StrCat(
      plan.status() == v1::Plan::STATUS_INFEASIBLE ? "no plan fits" : "found no plan that fits",
      " in ", FormatBytes(limit), " a device. The least memory found is ", FormatBytes(peak),
      ", on the mesh ", Printable(FormatMesh(plan.mesh())), ".\n", MemorySection(cost),
      Section("What would help", help));
}

}  // namespace shardwright
