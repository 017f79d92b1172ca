// The layouts and settings that a trainer runs as estimated, on one number of devices.
//
// They are the conventional layouts of layout_space.h that its constraints allow, with each of its
// levels of recomputation and each of its offloads. Overlap never lengthens a step, so a layout has
// all that the trainer can give it. Only that of the experts takes memory, and is tried both ways.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "strategy/allocation/allocation.h"
#include "strategy/baselines/layout_bound.h"
#include "strategy/trainers/constraints.h"

namespace shardwright {

int64_t KeyOf(const Overlap& overlap);  // As in Choices.

// A job under each overlap.
class JobByOverlap {
 public:
  JobByOverlap(const Job& job, const Offload& offload);
  JobByOverlap(const JobByOverlap&) = delete;

  Job With(const Overlap& overlap) const;

 private:
  Job job_;
  std::array<Cluster, 16> clusters_;
};

// Thread-safe. The job's model must outlive it.
class TrainerSpace {
 public:
  struct Split {
    LayoutSpec spec;
    std::vector<ZeroChoice> choices;  // By `replicate`.
    ZeroChoice leanest;               // None of them needs less memory.
    std::vector<int64_t> counts;      // Of micro-batches.
  };
  // Splits that differ only in dp, pp and the experts' own mesh.
  using Group = std::vector<Split>;

  // One offload.
  struct Variant {
    Variant(const TrainerSpace& space, const Offload& offload);

    const TrainerSpace& space;
    Offload offload;
    JobByOverlap jobs;
    LayoutBounds whole_level, some_layers;  // For one level, and for none beside full.
    double host_update_seconds = 0;         // At the least, for a byte of trained weights.
  };

  TrainerSpace(Trainer trainer, const Job& whole, DeviceAllocation devices, const Choices& fixed);

  const TrainerRules& rules() const { return rules_; }
  const JobFacts& facts() const { return facts_; }
  const DeviceAllocation& devices() const { return devices_; }
  const Workload& workload() const { return workload_; }
  const LayoutSpace& layouts() const { return layouts_; }
  const std::vector<Group>& groups() const { return groups_; }
  const std::deque<Variant>& variants() const { return variants_; }
  // Each comes after the sets of modules that it includes.
  const std::vector<Recompute>& levels() const { return levels_; }
  // Whether the level is full, and may be that of only some layers.
  bool Mixes(size_t level) const { return level > 0 && levels_[level] == Recompute::kFull; }
  // If there are no groups: the objection to the layout that came nearest.
  Objection objection() const { return objection_; }

  // Those that differ only in their recomputation and their settings count as one.
  int64_t SizeOf(const Split& split, int64_t count) const;
  int64_t SizeOf(const Group& group) const;

  // For the layouts of a split with its count. They differ in `ep`, and lack `pp` unless it is
  // fixed.
  absl::InlinedVector<Overlap, 2> OverlapsOf(const LayoutSpec& split) const;
  // One of those, with `pp` if this layout can have it.
  Overlap Completed(Overlap overlap, const LayoutSpec& spec) const;

  // Bounds on the blocks, by level. Each is worked out once.
  // Of the whole batch on one data-parallel rank. Unless `all_levels`, only the first.
  absl::StatusOr<const LevelLoads*> LoadsOf(const Group& group, bool all_levels) const;
  // Of one micro-batch of that split. Null if the batch cannot run in parts of that size.
  absl::StatusOr<const LevelLoads*> LoadsOf(const Group& group, const LayoutSpec& split,
                                            const Overlap& overlap) const;
  double work() const { return static_cast<double>(work_); }  // That those have taken.

 private:
  template <typename Key, typename Value>
  class Cache {
   public:
    template <typename Make>
    const absl::StatusOr<Value>& Get(const Key& key, Make make) {
      std::unique_lock lock(mutex_);
      auto& entry = entries_[key];
      lock.unlock();
      std::call_once(entry.first, [&] { entry.second = make(); });
      return entry.second;
    }

   private:
    std::mutex mutex_;
    std::map<Key, std::pair<std::once_flag, absl::StatusOr<Value>>> entries_;
  };

  void AddSplit(const LayoutSpec& spec, Group& group);
  // Whether there is none. `depth` says how much of the layout had passed.
  bool Passes(const Objection& objection, int depth);
  absl::StatusOr<SplitProfile> Profile(const LayoutSpec& split, int64_t count, size_t levels) const;

  Trainer trainer_;
  const TrainerRules& rules_;
  DeviceAllocation devices_;
  Choices fixed_;
  Workload workload_;
  JobFacts facts_;
  LayoutSpace layouts_;
  JobByOverlap unoffloaded_;
  std::vector<ExpertsOp> experts_;
  std::vector<Recompute> levels_;
  std::vector<Group> groups_;
  std::deque<Variant> variants_;
  std::map<std::pair<int64_t, int64_t>, int64_t> stage_layouts_;  // How many, by pp and count.
  Objection objection_;
  int objection_depth_ = -1;
  mutable Cache<std::pair<const Group*, bool>, LevelLoads> group_loads_;
  mutable Cache<std::pair<const Group*, int64_t>, SplitProfile> profiles_;  // By `micro`.
  // And by ep, etp and the experts' overlap.
  mutable Cache<std::tuple<const Group*, int64_t, int64_t, int64_t, bool>, LevelLoads> split_loads_;
  mutable std::atomic<int64_t> work_ = 0;
};

}  // namespace shardwright
