#include "formats/huggingface/experts.h"

#include "base/status.h"
#include "formats/graph_writer.h"

namespace shardwright {

absl::Status Experts::ReadCounts(Config& config, const Keys& keys) {
  count = config.Size(keys.count, config.Size("num_local_experts", keys.default_count));
  chosen = config.Size("num_experts_per_tok", keys.default_chosen);
  if (!config.status().ok() || chosen <= count) return absl::OkStatus();
  return BadInput("num_experts_per_tok is ", chosen, ", but must be at most ", keys.count,
                  ", which is ", count);
}

std::string Experts::Add(Decoder& net, const std::string& name, const std::string& x) const {
  const auto with_axis = [&](const std::string& own, std::string_view type,
                             const std::string& input, int64_t axis) {
    const std::string result = net.Op(name + own, type, {input});
    SetNumbers(net.last_op(), "axis", {axis});
    return result;
  };
  const std::string logits = net.Linear(name + ".gate", x, hidden, count, false);
  std::string weights =
      net.Op(name + ".gate.top_k", "top_k", {net.Op(name + ".gate.scores", scoring, {logits})});
  SetNumbers(net.last_op(), "k", {chosen});
  const std::string choice = name + ".gate.choice";
  net.last_op().add_outputs(choice);
  if (normalized) {
    const std::string total = with_axis(".gate.total", "reduce_sum", weights, -1);
    SetNumbers(net.last_op(), "keepdims", {1});
    weights = net.Op(name + ".gate.shares", "div", {weights, total});
  }
  const auto project = [&](const std::string& own, const std::string& input, int64_t in,
                           int64_t out) {
    return net.Op(name + own + ".product", "grouped_linear",
                  {input, net.Parameter(name + own, {count, out, in}), choice});
  };
  const std::string both =
      project(".experts.gate_up_proj", with_axis(".experts.rows", "expand_dims", x, 2), hidden,
              2 * intermediate);
  const auto [gate, up] = net.Split(name + ".experts.halves", both, intermediate, intermediate);
  std::string y = net.Activation(name + ".experts.act_fn", gate, activation);
  y = project(".experts.down_proj", net.Op(name + ".experts.gated", "mul", {y, up}), intermediate,
              hidden);
  y = net.Op(name + ".experts.weighted", "mul",
             {y, with_axis(".experts.weights", "expand_dims", weights, 3)});
  return with_axis(".experts.sum", "reduce_sum", y, 2);
}

}  // namespace shardwright
