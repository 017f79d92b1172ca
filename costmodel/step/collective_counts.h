// The collectives of a step, with equal calls counted together.
#pragma once

#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "costmodel/collectives/collectives.h"
#include "costmodel/step/trace.h"

namespace shardwright {

struct CollectiveCalls {
  Collective collective;  // With no axes, it runs along the pipeline.
  Phase phase;
  TensorId tensor;
  int stage;
  int64_t count;
  double seconds;           // Of all the calls.
  bool statistics = false;  // It moves a few numbers for each row of `tensor`, and not the tensor.
  bool background = false;
};

class CollectiveCounts {
 public:
  void Add(const CollectiveCalls& calls) {
    const Collective& own = calls.collective;
    const auto [entry, added] =
        index_.try_emplace({calls.tensor, own.kind, own.axes, own.bytes, calls.phase, calls.stage,
                            calls.statistics, calls.background},
                           list_.size());
    if (added) {
      list_.push_back(calls);
      return;
    }
    list_[entry->second].count += calls.count;
    list_[entry->second].seconds += calls.seconds;
  }

  std::vector<CollectiveCalls> Take() && { return std::move(list_); }  // In order of first call.

 private:
  std::vector<CollectiveCalls> list_;
  absl::flat_hash_map<std::tuple<TensorId, CollectiveKind, AxisSet, double, Phase, int, bool, bool>,
                      size_t>
      index_;
};

}  // namespace shardwright
