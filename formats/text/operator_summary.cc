#include "absl/strings/str_join.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

using Description = v1::OperatorDescription;

constexpr int kMostRanksShown = 16;

std::string Describe(const Description::Communication& call) {
  const auto& group = call.group();
  const std::string ranks =
      group.size() <= kMostRanksShown
          ? "ranks " + absl::StrJoin(group, ", ")
          : absl::StrCat(group.size(), " ranks from ", group[0], " to ", *group.rbegin());
  return absl::StrCat(call.kind() == v1::Collective::KIND_ALL_REDUCE ? "all-reduce" : "all-to-all",
                      " of ", Bytes(call.bytes()), " over ", ranks, ": ",
                      FormatSeconds(call.seconds()));
}

std::string OperandSection(const Description& op) {
  std::vector<TextRow> rows = {{"", "type", "shape", "tensor map", "slice", "gradient"}};
  for (const auto& [role, operands] :
       {std::pair("input ", &op.inputs()), {"output ", &op.outputs()}}) {
    for (int i = 0; const Description::Operand& each : *operands) {
      rows.push_back({absl::StrCat(role, i++), each.dtype(), Brackets(each.shape()),
                      Brackets(each.tensor_map()), Brackets(each.slice_shape()),
                      each.has_gradient_reduction() ? Describe(each.gradient_reduction()) : ""});
    }
  }
  return Section("Operands", rows);
}

std::string CostSection(const Description::OperatorCost& cost) {
  std::vector<TextRow> rows = {{"", "FLOPs", "memory traffic", "compute", "communication"}};
  for (const auto& [name, pass] :
       {std::pair("forward", &cost.forward()), {"backward", &cost.backward()}}) {
    rows.push_back({name, FormatCount(pass->flops()), FormatBytes(pass->memory_traffic_bytes()),
                    FormatSeconds(pass->compute_seconds()),
                    FormatSeconds(pass->communication_seconds())});
  }
  return Section("Predicted cost on a device", rows, "lrrrr");
}

}  // namespace

std::string Summarize(const Description& op) {
  const std::string strategy =
      absl::StrJoin(op.strategy(), ", ", [](std::string* out, const v1::Slices& slices) {
        absl::StrAppend(out, "(", absl::StrJoin(slices.counts(), ", "), ")");
      });
  const std::string title = absl::StrCat(Printable(op.type()), " under (", strategy, ")");
  if (!op.legal()) return absl::StrCat(title, " is not legal: ", Printable(op.reason()), "\n");
  std::vector<TextRow> rows = {{"device matrix", Brackets(op.device_matrix())},
                               {"repeated calculation", absl::StrCat(op.repeated_calculation())}};
  for (const Description::Communication& call : op.forward_communication()) {
    rows.push_back({"forward communication", Describe(call)});
  }
  rows.push_back({"time", FormatSeconds(op.cost().seconds()) + " predicted"});
  rows.push_back({"memory", absl::StrCat(Bytes(op.cost().memory_bytes()), "; ",
                                         Bytes(op.cost().saved_bytes()), " kept for backward")});
  return absl::StrCat(title, " is legal\n", FormatTable(rows), OperandSection(op),
                      CostSection(op.cost()));
}

}  // namespace shardwright
