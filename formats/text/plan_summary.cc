#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/peft_names.h"
#include "base/text.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"
#include "formats/text/units.h"

namespace shardwright {
namespace {

std::string MemorySection(const v1::Cost& cost) {
  std::vector<TextRow> rows;
  for (const auto& [kind, bytes] : MemoryKinds(cost.memory())) rows.push_back({kind, Bytes(bytes)});
  const bool updating = cost.peak_phase() == v1::PHASE_UPDATE;
  const std::string when = cost.peak_operator().empty()
                               ? (updating ? "the optimizer's step" : "the end of the forward pass")
                               : absl::StrCat(Printable(cost.peak_operator()), ", ",
                                              Plain(v1::Phase_Name(cost.peak_phase())));
  return Section(absl::StrCat("Memory of a device at its peak (", when, ")"), rows, "lr");
}

std::string HostNote(const v1::Cost& cost) {
  constexpr double kWorthShowing = 0.01;
  if (cost.host_seconds() <= kWorthShowing * cost.step_seconds()) return "";
  return absl::StrCat(" (", FormatSeconds(cost.host_seconds()), " of it waiting for the host)");
}

// "x=64 (64 devices along one axis, x)"
std::string DescribeMesh(const v1::Plan& plan) {
  if (const auto& groups = plan.allocation().groups(); !groups.empty()) {
    return Printable(absl::StrJoin(groups, " | ", [](std::string* out, const auto& group) {
      out->append(FormatMesh(group.mesh()));
    }));
  }
  const auto& axes = plan.mesh().axes();
  const std::string sizes = absl::StrJoin(
      axes, " by ", [](std::string* out, const auto& axis) { absl::StrAppend(out, axis.size()); });
  const std::string words = axes.size() == 1
                                ? absl::StrCat(sizes, " devices along one axis, ", axes[0].name())
                                : absl::StrCat("a grid of ", sizes, " devices");
  return absl::StrCat(FormatMesh(plan.mesh()), " (", sizes == "1" ? "one device" : words,
                      plan.has_pipeline() ? "; the pipeline runs along pp)" : ")");
}

std::string DescribeStatus(const v1::Plan& plan) {
  const v1::Plan::Status status = ProvedStatus(plan);
  std::string_view meaning = "it does not fit in memory";
  if (Fits(plan.cost())) meaning = "it fits in memory, and is not proved the fastest";
  if (status == v1::Plan::STATUS_OPTIMAL) meaning = "it fits, and is within --gap of the bound";
  return absl::StrCat(Plain(v1::Plan::Status_Name(status)), " (", meaning, ")");
}

// Indented lines that explain each term whose mark occurs in `text`.
using LegendTerm = std::pair<std::string_view, std::string_view>;
std::string Legend(std::string_view text, std::initializer_list<LegendTerm> terms) {
  constexpr size_t kWidth = 100;
  std::vector<std::string> lines;
  for (const auto& [mark, meaning] : terms) {
    if (!absl::StrContains(text, mark)) continue;
    if (lines.empty() || lines.back().size() + meaning.size() >= kWidth) lines.emplace_back(" ");
    absl::StrAppend(&lines.back(), " ", meaning, ".");
  }
  return lines.empty() ? "" : absl::StrJoin(lines, "\n") + "\n";
}

std::string Headline(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  std::vector<TextRow> rows = {
      {"mesh", DescribeMesh(plan)},
      {"step time",
       absl::StrCat(FormatSeconds(cost.step_seconds()), " predicted: compute ",
                    FormatSeconds(cost.compute_seconds()), HostNote(cost),
                    ", exposed communication ", FormatSeconds(cost.exposed_communication_seconds()),
                    " (not overlapped)",
                    plan.has_pipeline()
                        ? ", bubble " + FormatSeconds(cost.bubble_seconds()) + " (stages idle)"
                        : "")},
      {"peak memory",
       absl::StrCat(Bytes(cost.peak_memory_bytes()), " of ", Bytes(cost.memory_limit_bytes()),
                    cost.peak_memory_bytes() <= cost.memory_limit_bytes() ? " on the fullest device"
                                                                          : ": DOES NOT FIT")}};
  if (plan.has_accuracy()) {
    rows.insert(rows.end() - 1,
                {"expected error",
                 absl::StrFormat("%.0f%%: %s", std::ceil(100 * plan.accuracy().expected_error()),
                                 plan.accuracy().basis())});
  }
  if (const std::string text = DescribeFineTuning(plan.options()); !text.empty()) {
    rows.push_back({"fine-tuning", text});
  }
  if (plan.options().mtp() > 0) {
    rows.push_back({"multi-token", absl::StrCat("prediction of depth ", plan.options().mtp())});
  }
  for (const auto& [name, text] : FactsOfStep(plan)) rows.push_back({name, text});
  const v1::Search& search = plan.search();
  const bool for_trainer = plan.has_search() && !plan.trainer().empty();
  if (for_trainer) {
    rows.push_back(
        {"framework", absl::StrCat("only what ", plan.trainer(), " can run: ", plan.layout())});
  } else if (!search.framework().empty()) {
    rows.push_back({"framework", "only plans that " + search.framework() + " can express"});
  }
  if (search.has_objective_seconds()) {
    const bool free = search.fixed().empty() && search.framework().empty() &&
                      search.pins().empty() && search.mesh_sizes().empty();
    rows.push_back(
        {"lower bound",
         search.has_proved_gap()
             ? absl::StrFormat("%s (gap %.2f%%): no plan%s can be predicted faster than this",
                               FormatSeconds(search.lower_bound_seconds()),
                               100 * search.proved_gap(), free ? "" : " within your constraints")
             : "none on the step time; plan again to get one"});
    const std::string meshes = absl::StrFormat("%d mesh%s and ", search.meshes_size(),
                                               search.meshes_size() == 1 ? "" : "es");
    rows.push_back(
        {"searched",
         absl::StrFormat("%s%s conventional layouts in %.1f s%s", for_trainer ? "" : meshes,
                         FormatCount(static_cast<double>(search.layouts_priced()) +
                                     static_cast<double>(search.layouts_pruned())),
                         search.wall_seconds(),
                         search.fixed().empty() ? "" : ", with " + search.fixed())});
  }
  rows.push_back({"status", DescribeStatus(plan)});
  return FormatTable(AfterUnits(plan, rows));
}

std::vector<TextRow> LayoutRows(const v1::Plan& plan,
                                const google::protobuf::RepeatedPtrField<v1::Baseline>& entries,
                                std::string& layouts) {
  std::vector<TextRow> rows;
  for (const v1::Baseline& entry : entries) {
    layouts += "," + entry.layout();
    const double ratio =
        plan.cost().step_seconds() > 0 ? entry.step_seconds() / plan.cost().step_seconds() : 1;
    rows.push_back(
        {entry.name(), entry.layout(), FormatSeconds(entry.step_seconds()),
         Bytes(entry.peak_memory_bytes()),
         entry.fits() ? absl::StrFormat("%.3f x this plan's time", ratio) : "does not fit"});
  }
  return rows;
}

std::string BaselineSection(const v1::Plan& plan) {
  std::string layouts;
  const std::vector<TextRow> trainers = LayoutRows(plan, plan.trainers(), layouts);
  std::vector<TextRow> rows = LayoutRows(plan, plan.baselines(), layouts);
  // A trainer's one baseline is the plan itself.
  if (plan.has_search() && !plan.trainer().empty()) rows.clear();
  return Section("The best found for each trainer, under its own costs (plan --framework NAME)",
                 trainers, "llrr") +
         Section("Baselines, under the same cost model", rows, "llrr") +
         Legend(layouts, {{",dp=", "dp, tp: data- and tensor-parallel degrees"},
                          {",sp=", "sp=1: sequence parallelism"},
                          {",zero=", "zero: the ZeRO stage"},
                          {",pp=", "pp: pipeline ranks"},
                          {",vpp=", "vpp: stages on each rank"},
                          {",cp=", "cp: context-parallel degree"},
                          {",ep=", "ep: expert-parallel degree"},
                          {",etp=", "etp: the experts' tensor-parallel degree"},
                          {",replicate=", "replicate: groups that ZeRO does not shard over"},
                          {",stage_layers=", "stage_layers: the layers of each stage"},
                          {",recompute_layers=", "recompute_layers: of each stage"},
                          {",recompute_every=", "recompute_every: one layer in so many"},
                          {",devices=", "devices: how many it uses, of each kind"},
                          {",micro=", "micro: samples in a micro-batch"}});
}

std::string StageSection(const v1::Plan& plan) {
  std::map<int, std::vector<const v1::Pipeline::Stage*>> by_rank;
  for (const v1::Pipeline::Stage& stage : plan.pipeline().stages()) {
    by_rank[stage.rank()].push_back(&stage);
  }
  std::vector<TextRow> rows;
  for (const auto& [rank, stages] : by_rank) {
    std::vector<int> layers;
    double seconds = 0;
    for (const v1::Pipeline::Stage* stage : stages) {
      layers.push_back(stage->layers());
      seconds += stage->forward_seconds() + stage->backward_seconds();
    }
    rows.push_back({absl::StrCat("rank ", rank), absl::StrJoin(layers, "+") + " layers",
                    FormatSeconds(seconds) + " a micro-batch",
                    Bytes(stages[0]->peak_memory_bytes())});
  }
  return Section("Pipeline", rows, "lrrr");
}

std::string SearchSection(const v1::Search& search) {
  std::map<std::tuple<int, int, int64_t, int>, int> configs;
  for (const v1::Search::MeshResult& mesh : search.meshes()) {
    ++configs[{mesh.pp(), mesh.vpp(), mesh.micro_batches(), mesh.recomputed_blocks()}];
  }
  std::vector<TextRow> rows;
  for (const auto& [key, meshes] : configs) {
    const auto& [pp, vpp, micro_batches, recomputed] = key;
    rows.push_back({absl::StrCat("pp=", pp, ",vpp=", vpp, ",micro_batches=", micro_batches),
                    absl::StrCat(recomputed, " recomputed"),
                    absl::StrCat(meshes, meshes == 1 ? " mesh  " : " meshes")});
  }
  return Section("Searched operator by operator", rows, "lrr");
}

std::string CollectiveSection(const v1::Plan& plan) {
  struct Total {
    double calls = 0, bytes = 0, seconds = 0;
  };
  const Pipeline pipeline = PipelineOf(plan);
  std::map<TextRow, Total> totals;
  for (const v1::Collective& each : plan.collectives()) {
    if (each.stage() < 0 || pipeline.RankOf(each.stage()) != 0) continue;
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
  return Section(
      plan.has_pipeline() ? "Collectives in a step, at the first rank" : "Collectives in a step",
      rows, "lllrrr");
}

std::string LayoutSections(const v1::Plan& plan) {
  std::string layouts;
  std::vector<TextRow> parameters;
  for (const v1::Parameter* each : WeightsOf(plan)) {
    absl::StrAppend(&layouts, each->layout(), each->optimizer_layout());
    const bool trained = std::ssize(parameters) < plan.parameters_size();
    parameters.push_back({each->name(), each->layout(),
                          Brackets(each->shape()) + " -> " + Brackets(each->local_shape()),
                          trained ? PerStepWorkOf(*each) : "frozen, " + each->dtype()});
  }
  std::vector<TextRow> operators;
  for (const v1::Operator& each : plan.operators()) {
    if (each.view()) continue;
    operators.push_back(
        {each.name(), each.type() + (each.fused().empty() ? "" : ", fused"), FormatOperands(each)});
    layouts += operators.back().back();
  }
  return absl::StrCat(
      "\nA layout says how a tensor lies along each mesh axis",
      plan.has_pipeline() ? " but pp" : "",
      plan.allocation().groups().empty() ? "" : ", on its own group's mesh", ":\n",
      Legend(layouts, {{"S", "S(d): split along dimension d"},
                       {"I", "I: whole on every device"},
                       {"R", "R: whole, with a gradient to sum"},
                       {"P", "P: a partial sum"},
                       {"outer", "outer=n: each of the dimension's n pieces is split"},
                       {"inner", "inner=n: in runs of n elements"},
                       {"order", "order: which axis splits first"},
                       {"*", "*: gathered again for backward"}}),
      "  A parameter shows its whole shape -> a device's part. An operator shows inputs -> "
      "outputs.\n",
      Section("Parameters", FoldLayers(parameters)), Section("Operators", FoldLayers(operators)));
}

}  // namespace

std::string SummarizePlan(const v1::Plan& plan) {
  return absl::StrCat(Printable(Title(plan)), "\n", Headline(plan), BaselineSection(plan),
                      SearchSection(plan.search()), StageSection(plan), MemorySection(plan.cost()),
                      CollectiveSection(plan), LayoutSections(plan));
}

std::string ExplainNoFit(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const v1::Memory& memory = cost.memory();
  if (!FitsOnHost(cost)) {
    return absl::StrCat(
        "found no plan that fits: it offloads ", Bytes(cost.host_memory_bytes()),
        " from a device, which has ", Bytes(cost.host_memory_limit_bytes()),
        " of its host's memory.\n",
        Section("What would help",
                {{"no key offload, so that the search chooses what is offloaded"},
                 {"device.host_memory_gib in a cluster file, if your hosts have more"}}));
  }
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
        "%s: activations must shrink to %.0f%% of their size",
        plan.batch() > plan.micro_batches() ? "a smaller --batch or --seq" : "a smaller --seq",
        std::floor(100 * (limit - state) / (peak - state)))});
  }
  if (!plan.search().fixed().empty()) help.push_back({"fewer choices in --fix"});
  if (plan.options().optimizer() != v1::OPTIMIZER_SGD && memory.optimizer_state_bytes() > 0) {
    help.push_back({"--optimizer sgd, which keeps no moments"});
  }
  if (HasFrozenWeights(plan) && plan.options().frozen_dtype() != v1::FROZEN_DTYPE_NF4) {
    help.push_back({"--frozen-dtype nf4, which stores frozen matrices in 4.5 bits"});
  }
  const auto is_wide = [](const v1::Parameter* each) {
    return each->dtype() == "f32" && !IsAdapter(each->name());
  };
  if (std::ranges::any_of(WeightsOf(plan), is_wide)) {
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
