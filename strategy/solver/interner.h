#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"

namespace shardwright::solver {

// Numbers lists by their contents, and keeps each distinct one once. References stay valid.
template <typename T>
class Interner {
 public:
  Interner() = default;
  Interner(Interner&&) noexcept = default;
  Interner& operator=(Interner&&) noexcept = default;

  int Add(absl::Span<const T> list) {
    if (const auto found = ids_.find(list); found != ids_.end()) return found->second;
    const int id = size();
    ids_.emplace(lists_.emplace_back(list.begin(), list.end()), id);
    return id;
  }

  const std::vector<T>& operator[](int id) const { return lists_[id]; }
  int size() const { return static_cast<int>(ids_.size()); }

  std::vector<std::vector<T>> Release() && {
    return {std::make_move_iterator(lists_.begin()), std::make_move_iterator(lists_.end())};
  }

 private:
  std::deque<std::vector<T>> lists_;
  absl::flat_hash_map<absl::Span<const T>, int> ids_;
};

}  // namespace shardwright::solver
