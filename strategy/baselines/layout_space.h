// The conventional layouts that exist for a job. Each is a split of the operators, a count of
// micro-batches, a way to shard the parameters, a pipeline with its stages, and what is recomputed.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "strategy/baselines/balanced_stages.h"
#include "strategy/baselines/families.h"

namespace shardwright {

// Plan.apply runs every schedule. Those that only reorder the backward pass are for training.
bool MayUseSchedule(const Model& model, const Choices& fixed, Schedule schedule);

struct ZeroChoice {
  int64_t replicate;
  int zero;
};

struct StageLayout {
  Pipeline pipeline;
  std::vector<int> stage_layers;  // As in LayoutSpec.
  std::vector<int> cuts;
  std::vector<int> rank_layers;
  int most_layers = 0;  // Of a stage.
};

// One that can run so many micro-batches.
struct RunnableStages {
  const StageLayout* layout;
  Families families;
  // By chunk of the first rank: the micro-batches that it holds before its first backward pass.
  absl::InlinedVector<int, 4> in_flight;
};

// How a pipeline's stages may share the layers. Evenly and by their time are always tried.
enum class StageSplits : uint8_t {
  kUsual,
  kWeighted  // Also evenly, but with the embedding and the loss each counted as up to two layers.
};

// Thread-safe.
class LayoutSpace {
 public:
  // With a `mesh`, only degrees that are runs of its axes count.
  LayoutSpace(const Workload& workload, const Choices& fixed, const std::optional<Mesh>& mesh,
              StageSplits splits = StageSplits::kUsual);

  // The splits, in groups that differ only in dp, pp and the experts' own mesh. A split has the
  // defaults of LayoutSpec for all else.
  const std::vector<std::vector<LayoutSpec>>& groups() const { return groups_; }
  const std::vector<Recompute>& levels() const { return levels_; }  // The lightest first.

  std::vector<int64_t> CountsOf(const LayoutSpec& split) const;  // Ascending.
  // Where `dp` does not divide the micro-batch, some ranks have a sample fewer.
  void SetCount(int64_t count, LayoutSpec& split) const;
  std::vector<ZeroChoice> ZeroChoicesOf(const LayoutSpec& split) const;          // By `replicate`.
  const std::vector<RunnableStages>& StagesOf(int64_t pp, int64_t count) const;  // Simplest first.
  int64_t StageLayoutCount(int64_t pp, int64_t count) const;
  // Those that differ only in what they recompute count as one.
  int64_t SizeOf(const std::vector<LayoutSpec>& group) const;

 private:
  struct Runnable {
    std::vector<RunnableStages> all;
    std::once_flag filled;  // `in_flight`.
  };

  void ListStages(int64_t pp, const StageBalancer& balancer, StageSplits splits);
  void ListExperts(LayoutSpec spec);
  void ListModes(LayoutSpec spec);

  const Workload& workload_;
  const Model& model_;
  Choices fixed_;
  std::optional<Mesh> mesh_;
  int64_t batch_;
  std::vector<int64_t> counts_, divisors_;  // Of the batch, and of the devices.
  std::vector<Recompute> levels_;
  std::vector<std::vector<LayoutSpec>> groups_;
  std::map<std::tuple<int64_t, int64_t, bool, ContextMode, bool>, size_t> group_indices_;
  std::map<int64_t, std::vector<StageLayout>> stage_layouts_;         // By pp.
  mutable std::map<std::pair<int64_t, int64_t>, Runnable> runnable_;  // And by count.
};

}  // namespace shardwright
