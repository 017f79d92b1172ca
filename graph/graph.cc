#include "graph/graph.h"

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/depth_first_search.hpp>

#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

// An edge leads from an operator to each operator that it reads from.
using Dependencies = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS>;

struct Walk {
  std::vector<size_t> path, order, cycle;
};

class Recorder : public boost::default_dfs_visitor {
 public:
  explicit Recorder(Walk& walk) : walk_(&walk) {}

  void discover_vertex(size_t op, const Dependencies& /*graph*/) { walk_->path.push_back(op); }
  void finish_vertex(size_t op, const Dependencies& /*graph*/) {
    walk_->path.pop_back();
    walk_->order.push_back(op);
  }
  void back_edge(Dependencies::edge_descriptor edge, const Dependencies& graph) {
    if (!walk_->cycle.empty()) return;
    walk_->cycle.assign(std::ranges::find(walk_->path, target(edge, graph)), walk_->path.end());
  }

 private:
  Walk* walk_;
};

}  // namespace

absl::Status SortOps(Graph& graph) {
  std::vector<OpId> producer(graph.tensors.size(), kNone);
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    for (const TensorId output : graph.ops[op].outputs) producer[output] = op;
  }
  Dependencies dependencies(graph.ops.size());
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    for (const TensorId input : graph.ops[op].inputs) {
      if (input != kNone && producer[input] != kNone) add_edge(op, producer[input], dependencies);
    }
  }
  Walk walk;
  boost::depth_first_search(dependencies, boost::visitor(Recorder(walk)));
  if (!walk.cycle.empty()) {
    std::vector<std::string> names;
    names.reserve(walk.cycle.size());
    for (const size_t op : walk.cycle) names.push_back(graph.ops[op].name);
    return BadInput("the graph has a cycle through the operators ", QuoteList(names));
  }
  std::vector<Op> sorted;
  sorted.reserve(graph.ops.size());
  for (const size_t op : walk.order) sorted.push_back(std::move(graph.ops[op]));
  graph.ops = std::move(sorted);
  return absl::OkStatus();
}

std::vector<std::string> DropDeadOps(Graph& graph) {
  std::vector<bool> needed(graph.tensors.size());
  for (const TensorId output : graph.outputs) needed[output] = true;
  std::vector<Op> live;
  std::vector<std::string> dead;
  for (auto op = graph.ops.rbegin(); op != graph.ops.rend(); ++op) {
    if (std::ranges::none_of(op->outputs, [&](TensorId t) { return needed[t]; })) {
      dead.push_back(std::move(op->name));
      continue;
    }
    for (const TensorId input : op->inputs) {
      if (input != kNone) needed[input] = true;
    }
    live.push_back(std::move(*op));
  }
  std::ranges::reverse(live);
  std::ranges::reverse(dead);
  graph.ops = std::move(live);
  return dead;
}

}  // namespace shardwright
