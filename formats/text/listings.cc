#include "absl/strings/str_join.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

template <typename Tensors>
std::string TensorTable(std::string_view title, const Tensors& tensors) {
  std::vector<TextRow> rows;
  for (const auto& tensor : tensors) {
    rows.push_back({tensor.name(), tensor.dtype(), Brackets(tensor.shape())});
  }
  return rows.empty() ? "" : absl::StrCat("\n", title, "\n", FormatTable(FoldLayers(rows)));
}

}  // namespace

std::string Summarize(const v1::InspectResponse& model) {
  std::vector<TextRow> totals = {
      {"operators", FormatCount(model.operator_count())},
      {"parameters", FormatCount(static_cast<double>(model.parameter_count()))},
      {"forward matmul FLOPs", FormatCount(model.forward_matmul_flops())}};
  if (model.trained_parameter_count() != model.parameter_count()) {
    totals.insert(
        totals.end() - 1,
        {"trained parameters", FormatCount(static_cast<double>(model.trained_parameter_count()))});
  }
  if (model.holds_backward()) totals.push_back({"backward pass", "its own"});
  if (!model.unknown_ops().empty()) {
    totals.push_back({"unknown operators", absl::StrJoin(model.unknown_ops(), ", ")});
  }
  std::vector<TextRow> counts;
  for (const auto& each : model.op_counts()) {
    counts.push_back({each.type(), FormatCount(each.count())});
  }
  return absl::StrCat("Model ", Printable(model.model_name()), "\n", FormatTable(totals),
                      TensorTable("Inputs", model.inputs()),
                      TensorTable("Outputs", model.outputs()), "\nOperators\n",
                      FormatTable(counts, "lr"), TensorTable("Parameters", model.parameters()));
}

std::string Summarize(const v1::ListOpsResponse& ops) {
  std::vector<TextRow> rows;
  for (const auto& op : ops.ops()) rows.push_back({op.name(), absl::StrJoin(op.aliases(), " ")});
  return FormatTable(rows);
}

std::string Summarize(const v1::ListDevicesResponse& devices) {
  const auto number = [](double value) { return value > 0 ? absl::StrCat(value) : "-"; };
  std::vector<TextRow> rows = {
      {"device", "memory", "memory", "bf16", "fp8", "fp4", "in a node", "network", "NVLink",
       "kernels"},
      {"", "GiB", "GB/s", "TFLOP/s", "TFLOP/s", "TFLOP/s", "GB/s", "Gbit/s", "domain", ""}};
  for (const auto& each : devices.devices()) {
    rows.push_back({each.name(), number(each.memory_gib()),
                    number(each.memory_gigabytes_per_second()), number(each.bf16_teraflops()),
                    number(each.fp8_teraflops()), number(each.fp4_teraflops()),
                    number(each.link_gigabytes_per_second()), number(each.nic_gbps()),
                    number(static_cast<double>(each.nvlink_domain())),
                    each.measured() ? "fitted" : "assumed"});
  }
  return FormatTable(rows, "lrrrrrrrrl") +
         "\nPeaks are dense, and links are for one device in one direction. A V100's peak is for "
         "f16.\n"
         "Name a cluster as 8xH100 or 32x8xH100. A cluster file can describe any other device.\n";
}

std::string Summarize(const v1::ListStrategiesResponse& op) {
  std::vector<TextRow> rows = {
      {"layouts", "tensor maps", "forward", "backward", "own collectives", "result", "saved"}};
  for (const auto& strategy : op.strategies()) {
    std::string maps;
    const auto add_map = [&](const v1::TensorLayout& operand) {
      absl::StrAppend(&maps, "[",
                      absl::StrJoin(operand.tensor_map(), ",",
                                    [](std::string* out, const std::string& axes) {
                                      *out += axes.empty() ? "-" : axes;
                                    }),
                      "] ");
    };
    std::ranges::for_each(strategy.inputs(), add_map);
    maps += "-> ";
    std::ranges::for_each(strategy.outputs(), add_map);
    rows.push_back({FormatOperands(strategy), maps,
                    FormatSeconds(strategy.forward().compute_seconds()),
                    FormatSeconds(strategy.backward().compute_seconds()),
                    FormatSeconds(strategy.forward().communication_seconds() +
                                  strategy.backward().communication_seconds()),
                    Bytes(strategy.result_bytes()), Bytes(strategy.saved_bytes())});
  }
  return absl::StrCat(op.strategies_size(), " strategies of ", Printable(op.name()), " (",
                      Printable(op.type()), ") on the mesh ", Printable(FormatMesh(op.mesh())),
                      ", fastest first\n", FormatTable(rows, "llrrrrr"));
}

}  // namespace shardwright
