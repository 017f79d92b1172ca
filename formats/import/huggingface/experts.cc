#include "formats/import/huggingface/experts.h"

#include "base/status.h"
#include "formats/import/builder/graph_writer.h"

namespace shardwright {

absl::Status Experts::ReadCounts(Config& config, const Keys& keys) {
  count = config.Size(config.Either(keys.count, "num_local_experts"), keys.default_count);
  chosen = config.Size("num_experts_per_tok", keys.default_chosen);
  if (!config.status().ok() || chosen <= count) return absl::OkStatus();
  return BadInput("num_experts_per_tok is ", chosen, ", but must be at most ", keys.count,
                  ", which is ", count);
}

absl::Status Experts::CheckListed(Config& config, int64_t layers, Decoder::IsSparse is_sparse) {
  SW_ASSIGN_OR_RETURN(const std::vector<bool> listed,
                      ReadLayerKinds(config, "mlp_layer_types", layers, "dense", "sparse"));
  for (int64_t i = 0; i < std::ssize(listed); ++i) {
    if (listed[i] == is_sparse(i)) continue;
    return BadInput("mlp_layer_types[", i, "] is ", listed[i] ? "sparse" : "dense",
                    ", but this model type goes by its other keys, which disagree; remove it");
  }
  return absl::OkStatus();
}

std::string Experts::Add(Decoder& net, const std::string& name, const std::string& input) const {
  // Like dropout, jitter is a pass in training that keeps its noise for backward.
  const std::string x = net.Dropout(name + ".jitter", input, jitter);
  const std::string logits = net.Linear(name + ".gate", x, hidden, count, false);
  std::string weights =
      net.Op(name + ".gate.top_k", "top_k", {net.Op(name + ".gate.scores", scoring, {logits})});
  SetNumbers(net.last_op(), "k", {chosen});
  const std::string choice = name + ".gate.choice";
  net.last_op().add_outputs(choice);
  if (normalized) {
    const std::string total = net.Op(name + ".gate.total", "reduce_sum", {weights});
    SetNumbers(net.last_op(), "axis", {-1});
    SetNumbers(net.last_op(), "keepdims", {1});
    weights = net.Op(name + ".gate.shares", "div", {weights, total});
  }
  const std::string result = net.Op(
      name + ".experts", "experts",
      {x, net.Parameter(name + ".experts.gate_up_proj", {count, 2 * intermediate, hidden}),
       net.Parameter(name + ".experts.down_proj", {count, hidden, intermediate}), choice, weights});
  (*net.last_op().mutable_attrs())["activation"].set_string_value(activation);
  return result;
}

}  // namespace shardwright
