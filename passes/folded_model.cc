#include "passes/folded_model.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

constexpr int kLongestPeriod = 16;  // In blocks, of a pattern of layers.

// Whether it trains nothing that another block does, hands its results only to the next, and is
// neither the first nor the last to read what comes from further away.
bool StandsAlone(const Model& model, int b) {
  const OpRange own = model.blocks[b].ops;
  for (OpId id = own.begin; id < own.end; ++id) {
    for (int i = 0; i < model.rule(id).operands.size(); ++i) {
      const Value& value = model.value(OperandTensor(model.graph.ops[id], i));
      if (value.uses.empty()) continue;
      const int first = model.block_of[value.uses.front().op];
      const int last = model.block_of[value.uses.back().op];
      const bool near = value.producer != kNone && model.block_of[value.producer] >= b - 1;
      const bool ends = model.tensor(value).weight() || b == first || b == last;
      if (own.contains(value.producer) ? last > b + 1 : !near && first != last && ends) {
        return false;
      }
    }
  }
  return true;
}

// Finds the runs of blocks that can be left out. A block's trace depends on its own rules and on
// the forms of its neighbours: their operators and operands.
class Repeats {
 public:
  explicit Repeats(const Model& model) {
    absl::flat_hash_map<Rule, int> operand_ids;
    std::vector<int> operands;  // By rule.
    operands.reserve(model.rules.size());
    for (const Rule& rule : model.rules) operands.push_back(Id(operand_ids, Rule{rule.operands}));
    absl::flat_hash_map<std::vector<std::pair<std::string_view, int>>, int> form_ids;
    for (const Block& block : model.blocks) {
      std::vector<std::pair<std::string_view, int>> form;
      for (OpId op = block.ops.begin; op < block.ops.end; ++op) {
        form.emplace_back(model.graph.ops[op].type, operands[model.rule_of[op]]);
      }
      forms_.push_back(Id(form_ids, std::move(form)));
    }
    absl::flat_hash_map<std::vector<int>, int> kind_ids;
    kinds_.assign(forms_.size(), kNone);
    for (int b = 1; b + 1 < forms_.size(); ++b) {
      if (!StandsAlone(model, b)) continue;
      const auto [begin, end] = model.blocks[b].ops;
      std::vector<int> kind(model.rule_of.begin() + begin, model.rule_of.begin() + end);
      kind.insert(kind.end(), {forms_[b - 1], forms_[b], forms_[b + 1]});
      kinds_[b] = Id(kind_ids, std::move(kind));
    }
    kept_.assign(kind_ids.size(), kNone);
  }

  // The length of a run from `b` whose kinds are all kept already, and without which the blocks on
  // either side have neighbours as before; or 0.
  int RunAt(int b) const {
    for (int end = b + 1; end <= b + kLongestPeriod && KeptAs(end - 1) != kNone; ++end) {
      if (forms_[end - 1] == forms_[b - 1] && forms_[end] == forms_[b]) return end - b;
    }
    return 0;
  }

  int KeptAs(int b) const { return kinds_[b] == kNone ? kNone : kept_[kinds_[b]]; }
  void Keep(int b, int as) {
    if (kinds_[b] != kNone && kept_[kinds_[b]] == kNone) kept_[kinds_[b]] = as;
  }

 private:
  template <typename Key>
  static int Id(absl::flat_hash_map<Key, int>& ids, Key key) {
    return ids.try_emplace(std::move(key), ids.size()).first->second;
  }

  std::vector<int> forms_, kinds_;  // By block. One that must stay has no kind.
  std::vector<int> kept_;           // By kind: its block in the folded model.
};

// Gives the folded model the tensors that are `kept`, and numbers them anew.
void TakeTensors(const Model& whole, const std::vector<bool>& kept, Model& folded) {
  Graph& graph = folded.graph;
  std::vector<TensorId> ids(kept.size(), kNone);
  for (TensorId t = 0; t < kept.size(); ++t) {
    if (!kept[t]) continue;
    ids[t] = static_cast<TensorId>(graph.tensors.size());
    graph.tensors.push_back(whole.graph.tensors[t]);
    folded.parts.push_back(whole.parts[t]);
  }
  for (Tensor& tensor : graph.tensors) {
    if (tensor.updated_by != kNone) tensor.updated_by = ids[tensor.updated_by];
  }
  for (Op& op : graph.ops) {
    for (TensorId& t : op.inputs) t = ids[t];
    for (TensorId& t : op.outputs) t = ids[t];
  }
  for (TensorId& t : graph.outputs) t = ids[t];
}

}  // namespace

FoldedModel FoldRepeatedLayers(const Model& model) {
  const Graph& whole = model.graph;
  FoldedModel folded{.model = {.graph = {.name = whole.name,
                                         .outputs = whole.outputs,
                                         .holds_backward = whole.holds_backward,
                                         .plain_parameters = whole.plain_parameters,
                                         .outputs_like_inputs = whole.outputs_like_inputs},
                               .training = model.training}};
  Graph& graph = folded.model.graph;
  folded.model.micro_batches = model.micro_batches;
  folded.model.batch_parts = model.batch_parts;
  folded.model.needs_totals = model.needs_totals;
  folded.model.gathers_results = model.gathers_results;
  std::vector<TensorId> renamed(whole.tensors.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> kept(whole.tensors.size());
  Repeats repeats(model);
  std::vector<Rule> rules;
  std::vector<Block> blocks;
  for (int b = 0; b < model.blocks.size();) {
    const auto [begin, end] = model.blocks[b].ops;
    if (const int run = repeats.RunAt(b); run > 0) {
      // The next block reads the results of the one before the run, in place of its last one's.
      const OpRange last = model.blocks[b + run - 1].ops;
      for (OpId id = last.begin; id < last.end; ++id) {
        const std::vector<TensorId>& outputs = model.graph.ops[id].outputs;
        for (size_t i = 0; i < outputs.size(); ++i) {
          renamed[outputs[i]] = renamed[model.graph.ops[id - last.end + begin].outputs[i]];
        }
      }
      for (const int after = b + run; b < after; ++b) {
        folded.representative.push_back(repeats.KeptAs(b));
      }
      continue;
    }
    folded.representative.push_back(static_cast<int>(blocks.size()));
    repeats.Keep(b, folded.representative.back());
    const auto first = static_cast<OpId>(graph.ops.size());
    blocks.push_back({{first, first + end - begin}, model.blocks[b++].layer});
    for (OpId id = begin; id < end; ++id) {
      for (TensorId& input : graph.ops.emplace_back(model.graph.ops[id]).inputs) {
        input = renamed[input];
        kept[input] = true;
      }
      for (const TensorId output : whole.ops[id].outputs) kept[output] = true;
      rules.push_back(model.rule(id));
      if (!model.runs_ahead.empty()) folded.model.runs_ahead.push_back(model.runs_ahead[id]);
    }
  }
  for (const TensorId output : whole.outputs) kept[output] = true;
  for (TensorId t = 0; t < kept.size(); ++t) {
    const Tensor& tensor = whole.tensors[t];
    const bool unread = tensor.role == Role::kParameter && model.value(t).uses.empty();
    if (unread || tensor.role == Role::kInput) kept[t] = true;
  }
  TakeTensors(model, kept, folded.model);
  TraceDataflow(folded.model, std::move(rules));
  SetBlocks(folded.model, std::move(blocks));
  return folded;
}

}  // namespace shardwright
