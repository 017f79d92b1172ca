#include "costmodel/step/pipeline.h"

#include "base/limits.h"

namespace shardwright {

int64_t Pipeline::Shortened(int64_t micro_batches, int64_t most) const {
  const int64_t round = chunks == 1 ? ranks : micro_batches / Rounds(micro_batches);
  return std::min(micro_batches, CeilDiv(most, round) * round);
}

RankOrder::RankOrder(const Pipeline& pipeline, int rank, int64_t micro_batches, int64_t played,
                     bool training)
    : pipeline_(pipeline),
      rank_(rank),
      training_(training),
      round_(micro_batches / pipeline.Rounds(micro_batches)),
      forwards_(played * pipeline.chunks) {
  const int64_t after = pipeline.ranks - 1 - rank;
  const int64_t ahead = pipeline.chunks == 1 ? after : (pipeline.chunks - 1) * round_ + 2 * after;
  warmup_ = training ? std::min(ahead, forwards_) : forwards_;
}

Action RankOrder::operator[](int64_t index) const {
  bool backward = false;
  int64_t count = index;  // Of the actions in the same direction before it.
  if (index >= 2 * forwards_ - warmup_) {
    backward = true;
    count = index - forwards_;
  } else if (index >= warmup_) {
    backward = (index - warmup_) % 2 == 1;
    count = (index - warmup_) / 2 + (backward ? 0 : warmup_);
  }
  if (pipeline_.chunks == 1) return {rank_, count, backward};
  const int64_t turn = count / round_;
  const auto chunk = static_cast<int>(turn % pipeline_.chunks);
  return {(backward ? pipeline_.chunks - 1 - chunk : chunk) * pipeline_.ranks + rank_,
          turn / pipeline_.chunks * round_ + count % round_, backward};
}

}  // namespace shardwright
