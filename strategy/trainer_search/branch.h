// A set of a trainer's layouts, with bounds on their time and their memory.
#pragma once

#include <vector>

#include "strategy/baselines/standings.h"
#include "strategy/space/stop_check.h"
#include "strategy/trainer_search/trainer_space.h"

namespace shardwright {

struct Bound {
  Bound AtLeast(double other) const { return {std::max(seconds, other), bytes}; }

  double seconds = 0;  // Of those that fit.
  double bytes = 0;
};

struct Incumbent {
  bool fits() const { return layout.seconds < kInfinity; }
  void Offer(const Incumbent& other) {
    if (other.variant != nullptr && other.layout.Beats(layout)) *this = other;
  }

  EvaluatedLayout layout;
  const TrainerSpace::Variant* variant = nullptr;  // Null if there is no layout yet.
  Overlap overlap;
};

enum class Aim : uint8_t {
  kFastest,
  kSmallest,
  kEvery  // The fastest, with nothing ruled out by its bound.
};

// What working on some branches has come to.
struct Findings {
  bool Wants(const Bound& bound) const;

  Aim aim = Aim::kFastest;
  Incumbent best;
  Objection objection;  // To the first layout that was left out for one.
  int64_t evaluated = 0;
  double work = 0;  // In the solver's units.
};

struct Branch {
  // How much its bound has taken in.
  enum Depth : uint8_t {
    kGroup,          // Nothing.
    kProfiledGroup,  // The time of the group's operators.
    kSplit,          // That of a split with its count, as a share of the whole batch's.
    kProfiledSplit   // That of its own micro-batch and experts.
  };

  const TrainerSpace& space() const { return variant->space; }
  LayoutSpec Spec() const;  // The split, with its count.
  int64_t Size() const;     // As in TrainerSpace::SizeOf.

  const TrainerSpace::Variant* variant;
  const TrainerSpace::Group* group;
  Depth depth = kGroup;
  Bound bound;
  const TrainerSpace::Split* split = nullptr;
  int64_t count = 1;
  Overlap overlap;  // From TrainerSpace::OverlapsOf.
  const LevelLoads* loads = nullptr;
  double scale = 1;  // Of `loads`.
};

// Bounds from the loads of a split's blocks, at each level of recomputation.
class LevelBounds {
 public:
  LevelBounds(const TrainerSpace::Variant& variant, const LevelLoads& loads, double scale);

  // `spec` has a count. Its micro-batch is `scale` times that of the loads.
  RankLoad AverageRank(size_t level, const LayoutSpec& spec, double scale = 1) const;
  RankLoad FirstRank(size_t level, const RunnableStages& stages, int64_t count,
                     const Traffic& traffic = {}) const;

  // `ends_last` says that the step ends with the update of the rank whose load it is.
  Bound Of(size_t level, const RankLoad& load, const LayoutSpec& spec, ZeroChoice choice,
           bool ends_last, double scale = 1) const;
  // For any level and any stages.
  Bound OfAny(const LayoutSpec& spec, ZeroChoice choice, const Findings& findings,
              double scale = 1) const;

 private:
  const LayoutBounds& BoundsAt(size_t level) const;
  const LoadSums& SumsAt(size_t level) const;

  const TrainerSpace::Variant& variant_;
  const LevelLoads& loads_;
  double scale_;
  double copy_seconds_ = 0;  // For which one micro-batch's activations keep the host link busy.
  mutable std::vector<std::optional<LoadSums>> sums_;
};

// Replaces a branch that is not yet kProfiledSplit with those of its parts that are wanted.
absl::Status Deepen(const Branch& branch, Findings& findings, std::vector<Branch>& parts);

// Evaluates the layouts of a kProfiledSplit, as far as they are wanted. They are traced on the
// folded model. Returns whether it came to the end.
absl::StatusOr<bool> EvaluateBranch(const Branch& branch, const StopCheck& should_stop,
                                    Findings& findings);

}  // namespace shardwright
