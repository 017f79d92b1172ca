// Layouts, with all left out that depends on the mesh. What remains is how many devices split a
// tensor's batch, split anything else, or have it as I, R or P; between nodes, and inside one.
// Every step of a resharding is an arc between two such states that costs no more, or stays at one.
#pragma once

#include <array>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "strategy/bound/setting.h"

namespace shardwright {

// So many nodes, times so many devices in each.
struct Ways {
  int64_t outer = 1, inner = 1;

  int64_t all() const { return outer * inner; }
  Ways& operator*=(const Ways& other) {
    outer *= other.outer;
    inner *= other.inner;
    return *this;
  }
  auto operator<=>(const Ways&) const = default;
  template <typename H>
  friend H AbslHashValue(H h, const Ways& ways) {
    return H::combine(std::move(h), ways.outer, ways.inner);
  }
};

// Every way to write `whole` as a product of so many factors, and how many those are.
std::vector<std::vector<Ways>> Sharings(const Ways& whole, size_t factors);
double CountSharings(const Ways& whole, size_t factors);

// Seconds of one micro-batch, on the device and on its host.
struct DeviceAndHost {
  double device = 0, host = 0;

  // The host's share `pace` of a weighted mean.
  double Mean(double pace) const { return device + pace * (host - device); }
  DeviceAndHost& operator+=(const DeviceAndHost& other) {
    device += other.device;
    host += other.host;
    return *this;
  }
};

class DegreeStates {
 public:
  enum Kind : uint8_t { kBatch, kOtherSplit, kInvariant, kReplicated, kPartial, kKinds };
  using Degrees = std::array<Ways, kKinds>;
  struct Arc {
    int to, step;
  };

  explicit DegreeStates(const Ways& whole);

  int size() const { return static_cast<int>(states_.size()); }
  const Degrees& operator[](int state) const { return states_[state]; }
  int Find(const Degrees& degrees) const { return ids_.at(degrees); }
  int64_t Shards(int state) const;
  // Those that leave the state; or those that reach it, turned round.
  const std::vector<Arc>& Arcs(int state, bool turned) const {
    return arcs_[state][turned ? 1 : 0];
  }
  size_t arc_count() const { return arc_count_; }

  // By Arc::step, for a tensor of so many bytes and, if it has one, its gradient.
  std::vector<DeviceAndHost> StepTimes(const BoundSetting& setting, double bytes,
                                       bool gradient) const;

 private:
  struct Step {
    State from, to;
    Ways ways;
    int64_t shards;  // At the end that has more.

    auto operator<=>(const Step&) const = default;
  };

  std::optional<Step> StepBetween(int from, int to) const;

  Ways whole_;
  std::vector<Degrees> states_;
  absl::flat_hash_map<Degrees, int> ids_;
  std::vector<Step> steps_;
  std::vector<std::array<std::vector<Arc>, 2>> arcs_;
  size_t arc_count_ = 0;
};

}  // namespace shardwright
