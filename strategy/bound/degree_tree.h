// A model as a forest whose choices are degrees (degree_states.h), so that it stands for every
// mesh.
//
// Its nodes are the operators, inputs and outputs, and the held layouts of shared values. An edge
// is a resharding. An operator loses the edges that would close a cycle, which only lowers the
// cost, and dynamic programming then finds the least exactly. Parameters cost as in
// parameter_loads.h. O(edges x arcs) for each search.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "strategy/bound/degree_states.h"
#include "strategy/bound/parameter_loads.h"

namespace shardwright {

class DegreeTree {
 public:
  struct Solution {
    double cost = 0;
    std::vector<DeviceAndHost> blocks;
  };

  // For the setting's whole model, which must outlive it. Unless `deferred` counts, weights'
  // gradients take the device no time. A parameter's loads outside its block's kernels cost
  // `multipliers`.
  DegreeTree(const BoundSetting& setting, bool deferred, const Loads& multipliers);

  // About the work, in the solver's units, to make it and to search it once.
  static double Work(const BoundSetting& setting);

  // Each block costs a mean of its times, in which the host has its share of `paces`.
  Solution Least(const std::vector<double>& paces);
  double work() const { return work_; }

 private:
  using Port = std::vector<int>;  // The state that each of a node's options gives one tensor.
  using Times = std::vector<DeviceAndHost>;
  struct End {
    int node = kNone;
    const Port* port = nullptr;
  };
  struct Edge {
    End from, to;
    int block;
    const Times* steps;
  };
  struct Parameter {
    ParameterLoads loads;
    bool trained;
    std::map<double, Times> costs;  // Of one micro-batch, by pace and by state.
  };
  struct Node {
    const Times* options;
    int block;
    std::vector<std::pair<const Port*, Parameter*>> parameters;
    std::vector<int> edges;
    int up = kNone;  // The edge to its parent.
  };
  // The best of a subtree, for one state at its parent's end of the edge.
  struct Message {
    double cost = kInfinity;
    DeviceAndHost path;
    int option = 0;
  };
  using ParameterKey = decltype(std::declval<ParameterLoads>().Key());

  const std::vector<std::vector<Ways>>& SharingsAmong(size_t choices);
  const Times& OptionsOf(OpId op);
  const Port& PortOf(OpId op, int operand);
  Parameter& ParameterOf(const Value& value);
  const Times& CostsOf(Parameter& parameter, double pace);
  int AddNode(const Times& options, int block);
  template <typename Allows>
  End AddLayouts(int block, Allows allows);
  End AddSource(const Value& value);
  End AddHeld(const Value& value, End source);
  void Join(End from, End to, const Value& value, bool gradient, int block);
  void AddReads(OpId op, std::vector<End>& ends);
  void Root();
  void Spread(const Edge& edge, bool turned, double pace, std::vector<Message>& messages);

  const BoundSetting& setting_;
  const Model& model_;
  bool deferred_;
  Loads multipliers_;
  Ways whole_;
  DegreeStates states_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<int> trees_;  // By node, as a disjoint-set forest.
  std::vector<int> order_;  // Parents first.
  double work_ = 0;

  // What nodes and edges point to.
  std::map<size_t, std::vector<std::vector<Ways>>> sharings_;
  std::map<std::pair<int, unsigned>, Times> options_;
  std::map<std::vector<DegreeStates::Kind>, Port> ports_;
  std::map<ParameterKey, Parameter> parameters_;
  std::map<std::pair<double, bool>, Times> steps_;
  std::deque<std::pair<Times, Port>> layouts_;
};

}  // namespace shardwright
