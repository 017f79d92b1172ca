// A bound that counts reshardings, collectives' latency and launches, but not memory.
//
// A block takes the longer of its device's time and its host's, and so at least any weighted mean
// of the two. For given weights, degree_tree.h has the least sum over the blocks. Each block's
// weight then moves to where its last two solutions on either side cost the same.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "strategy/bound/degree_tree.h"
#include "strategy/bound/schedule_facts.h"

namespace shardwright {

class PacedBound {
 public:
  // `model` is the whole one of a micro-batch, and takes the place of the setting's.
  PacedBound(BoundSetting setting, std::shared_ptr<const Model> model);
  PacedBound(const PacedBound&) = delete;

  void Raise();
  bool done() const { return done_; }
  double work() const { return tree_.work(); }
  // `overhead` and `travelling` are as in Relaxation.
  double Seconds(const ScheduleFacts& facts, const Loads& overhead, double travelling) const;

 private:
  // The latest solutions of one block in which its host is the slower, and its device.
  struct Sides {
    std::optional<DeviceAndHost> host, device;
  };

  Loads ParameterMultipliers() const;

  std::shared_ptr<const Model> model_;
  BoundSetting setting_;
  bool round_trip_;  // It bounds one micro-batch's, and not the average rank's step.
  DegreeTree tree_;
  std::vector<double> paces_;
  std::vector<Sides> sides_;
  double seconds_ = 0;  // Of one micro-batch through all blocks.
  int rounds_ = 0;
  bool done_ = false;
};

}  // namespace shardwright
