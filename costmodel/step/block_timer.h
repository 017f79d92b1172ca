// The time side of a trace: adds each kernel and collective to its block's pass, and settles how
// much of the communication runs inside the kernels.
#pragma once

#include "costmodel/collectives/resharding.h"
#include "costmodel/kernels/comp_op_cost.h"
#include "costmodel/step/collective_counts.h"
#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"
#include "costmodel/step/transfers.h"

namespace shardwright {

// The part of `load` that a collective over `axes` adds to.
inline double& LoadOn(const MeshTopology& topology, AxisSet axes, NetworkLoad& load) {
  return topology.LeavesNodes(axes) ? load.between_nodes : load.in_node;
}

// Why a value changes its layout.
struct Move {
  const Value& value;
  bool leads = false;   // It is a parameter's first, which may run beside another block.
  AxisSet ring = 0;     // As CompOpCost::ring, if it is attention's keys or values.
  bool trades = false;  // Outside the ring, each rank trades half of them with the rank opposite.
};

class BlockTimer {
 public:
  // `calls` may be null.
  BlockTimer(const Job& job, const MeshTopology& topology, const Sharding& sharding,
             std::vector<BlockTrace>& traces, CollectiveCounts* calls);

  void BeginPass(int block, Phase phase);
  // Until it is unset, what is added runs for the second time.
  void SetRecomputing(bool recomputing) { recomputing_ = recomputing; }
  void Compute(double seconds, bool per_step, int kernels = 1);
  // Unless it `dispatches`, the experts' rows have travelled already.
  void RunOperator(OpId op, const CompOpCost& cost, bool backward, bool dispatches = true);
  void MoveForward(const Move& move, const ReshardingPath& path);
  void MoveBackward(const Move& move, const ReshardingPath& path);
  // After a block's backward pass, this also pairs it with its forward pass.
  void EndPass();

 private:
  // Communication that kernels could hide, and how long those take.
  struct Hidable {
    NetworkLoad load;
    double room = 0;

    double Share() const { return load.total() > room ? room / load.total() : 1; }
  };

  PassTrace& Pass() {
    return phase_ == Phase::kForward ? traces_[block_].forward : traces_[block_].backward;
  }
  void Launch(double count, bool per_step);
  void Reshard(const Move& move, Collective collective, bool backward);
  double NarrowShare(const Value& value, bool gradient) const;
  void Count(CollectiveCalls calls);
  double TensorParallelShare(CollectiveKind kind) const;
  void Hide(PassTrace& pass, const NetworkLoad& load, NetworkLoad& into) const;
  void PairDispatches();

  const Job& job_;
  const MeshTopology& topology_;
  const Sharding& sharding_;
  std::vector<BlockTrace>& traces_;
  CollectiveCounts* calls_;
  TransfersInForce transfers_;
  bool pairs_;
  int block_ = 0;
  Phase phase_ = Phase::kForward;
  bool recomputing_ = false;
  Hidable tensor_parallel_, ring_;
  std::vector<std::array<NetworkLoad, 2>> dispatches_;  // By block and Phase.
};

}  // namespace shardwright
