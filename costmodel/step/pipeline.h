// The order in which a pipeline's ranks work: 1F1B, interleaved if each has several stages
// (Narayanan et al. 2021). It is the order of torch.distributed.pipelining, and Megatron's too
// where the ranks divide the micro-batches.
#pragma once

#include <algorithm>
#include <cstdint>

namespace shardwright {

struct Pipeline {
  int ranks = 1;
  int chunks = 1;  // Stages at each rank.

  int stages() const { return ranks * chunks; }
  int RankOf(int stage) const { return stage % ranks; }
  // An interleaved pipeline takes this many equal rounds of micro-batches through all its stages.
  int64_t Rounds(int64_t micro_batches) const {
    return std::max<int64_t>(micro_batches / ranks, 1);
  }
  bool CanRun(int64_t micro_batches) const {
    return chunks == 1 || micro_batches % Rounds(micro_batches) == 0;
  }
  // The same work as `micro_batches`, but for whole rounds beyond about `most`.
  int64_t Shortened(int64_t micro_batches, int64_t most) const;
  auto operator<=>(const Pipeline&) const = default;
};

struct Action {
  int stage;
  int64_t micro_batch;
  bool backward;
};

// What one rank does in a step.
class RankOrder {
 public:
  // It stops after `played` of the micro-batches, a count from Pipeline::Shortened.
  RankOrder(const Pipeline& pipeline, int rank, int64_t micro_batches, int64_t played,
            bool training);

  int64_t size() const { return training_ ? 2 * forwards_ : forwards_; }
  Action operator[](int64_t index) const;

 private:
  Pipeline pipeline_;
  int rank_;
  bool training_;
  int64_t round_, forwards_, warmup_;
};

}  // namespace shardwright
