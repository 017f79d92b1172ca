// Pairs the parts of two graphs of one model, such as a config's and the capture of its module.
//
// The graphs share the names of their parameters, and nothing else. So an operator is known by its
// kind, its size, and its origin: the last module whose parameters it depends on. Operators that
// agree in all those are paired in order, if both graphs have as many.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "costmodel/step/sharding.h"

namespace shardwright {

// The models must outlive it. Arguments are of `to`, and results of `from`, or kNone.
class Correspondence {
 public:
  Correspondence(const Model& from, const Model& to);

  OpId Op(OpId op) const { return paired_[op]; }
  const std::vector<OpId>& LikeOps(OpId op) const { return alike_[op]; }  // Paired or not.
  int Input(OpId op, int input, OpId like) const;
  int ValueOf(int v) const;

  // By value of each model: its origin, numbered alike in both.
  const std::vector<int>& from_origins() const { return from_origins_; }
  const std::vector<int>& to_origins() const { return to_origins_; }

  // The strategy of `like`, or the layout of the value `like`, in the terms of `to`. Nothing if it
  // splits what is not there.
  std::optional<Strategy> Translate(const Strategy& strategy, OpId like, OpId op,
                                    const Mesh& mesh) const;
  std::optional<Layout> Translate(Layout layout, int like, int v, const Mesh& mesh) const;

  // One for each block of `from`, holding as many of its operators' pairs as can be.
  absl::StatusOr<std::vector<Block>> Blocks() const;

 private:
  const Model &from_, &to_;
  absl::flat_hash_map<std::string_view, int> parameters_;  // The values of `from`, by name.
  std::vector<int> from_origins_, to_origins_;
  std::vector<std::vector<OpId>> alike_;
  std::vector<OpId> paired_;
};

}  // namespace shardwright
