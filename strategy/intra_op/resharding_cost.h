// What one change of layout adds to the search's surrogate objective, and to memory.
#pragma once

#include <compare>
#include <optional>

#include "costmodel/collectives/resharding.h"

namespace shardwright {

// How a parameter gets from its optimizer's layout to the one that its reader needs.
enum class GatherPolicy : uint8_t {
  kKeep,      // For each micro-batch; the copy stays until backward.
  kRegather,  // For each micro-batch, and again for backward (ZeRO 3).
  kZero1,     // Once a step, as its gradient goes back (ZeRO 1).
  kZero2,     // Once a step, but its gradient goes back after each micro-batch (ZeRO 2).
};

// The layout in which a parameter that is kept or regathered lies during a step of several
// micro-batches: where every rank has it, its gradients are reduced together.
Layout AccumulationLayout(Layout optimizer, const Layout& needed);

struct LinkEnds {
  const Layout &from, &to;
  double from_bytes, to_bytes;
  const ReshardingCost& whole;
  // The path by way of AccumulationLayout(), if that is a third layout.
  const ReshardingCost *once, *each;
};

// How much of a background collective computation hides.
struct OverlapWindows {
  // Seconds of computation that it may hide behind.
  double forward_window = 0, backward_window = 0;
  double slowdown = 1;  // The share of the hidden part that still delays the step.

  auto operator<=>(const OverlapWindows&) const = default;
};

// One table of a link. Seconds are for one micro-batch.
struct ReshardingTable {
  enum Quantity : uint8_t {
    kSeconds,
    kCopyBytes,       // Of the result, if it is a new buffer.
    kMovingBytes,     // That, and any buffer on the way.
    kGatheringBytes,  // Of the result, if a collective makes it.
    kReducingBytes,   // Of the gradient, if a collective takes it back.
    kResidentBytes,   // What kZero1 or kZero2 adds for the whole step.
  };

  double operator()(const LinkEnds& ends, const MeshTopology& topology) const;
  auto operator<=>(const ReshardingTable&) const = default;

  Quantity quantity = kSeconds;
  GatherPolicy policy = GatherPolicy::kKeep;
  bool rerun = false;  // The link is recomputed together with its reader.
  bool stays = false;  // Its layout may not change, since only a chunk of it exists at a time.

  // The rest is for a parameter's first link.
  bool parameter = false;
  bool accumulates = false;  // It has a gradient, and there are several micro-batches.
  bool apart = false;        // Its optimizer's copy is a module's own parameter.
  double widening = 1;       // Of its gradients' sum, under kZero1.
  double once_weight = 1;    // Of what happens once a step.
  OverlapWindows windows;
  std::optional<int64_t> zero;  // The only way in which it may be sharded.
  bool must_shard = false;
  std::optional<int64_t> replicate;  // If it is sharded: how many ranks have each shard.
};

}  // namespace shardwright
