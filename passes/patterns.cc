#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

constexpr OpId kSeveral = -2;

// By tensor: the operator that reads it, if that is all that ever reads it.
std::vector<OpId> SoleReaders(const Graph& graph) {
  std::vector<OpId> readers(graph.tensors.size(), kNone);
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    for (const TensorId t : graph.ops[op].inputs) readers[t] = readers[t] == kNone ? op : kSeveral;
  }
  for (const TensorId output : graph.outputs) readers[output] = kSeveral;
  return readers;
}

}  // namespace

std::vector<Chain> FindChains(const Graph& graph, const Pattern& pattern) {
  std::vector<absl::flat_hash_set<std::string_view>> types;
  for (const std::string_view link : pattern) types.push_back(absl::StrSplit(link, ' '));
  const std::vector<OpId> readers = SoleReaders(graph);
  std::vector<bool> taken(graph.ops.size());
  std::vector<Chain> chains;
  for (OpId first = 0; first < graph.ops.size(); ++first) {
    Chain chain;
    for (OpId op = first; op >= 0 && chain.size() < types.size();) {
      const Op& own = graph.ops[op];
      if (taken[op] || !types[chain.size()].contains(own.type)) break;
      chain.push_back(op);
      op = own.outputs.size() == 1 ? readers[own.outputs[0]] : kNone;
    }
    if (chain.size() < types.size()) continue;
    for (const OpId op : chain) taken[op] = true;
    chains.push_back(std::move(chain));
  }
  return chains;
}

}  // namespace shardwright
