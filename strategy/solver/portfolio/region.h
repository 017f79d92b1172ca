// A part of the problem that is small enough for exact dynamic programming: some variables, each
// with a few values, while all others keep theirs.
#pragma once

#include <vector>

#include "strategy/solver/portfolio/float_network.h"

namespace shardwright::solver {

inline constexpr int kMaxCandidates = 64;

struct Region {
  int size() const { return static_cast<int>(variables.size()); }
  absl::Span<const int> Candidates(int member) const {
    return absl::MakeConstSpan(values.data() + firsts[member], values.data() + firsts[member + 1]);
  }

  // The first candidate is the variable's present value.
  void Add(int variable, absl::Span<const int> candidates) {
    variables.push_back(variable);
    values.insert(values.end(), candidates.begin(), candidates.end());
    firsts.push_back(static_cast<int>(values.size()));
  }

  std::vector<int> variables;
  std::vector<int> firsts = {0};
  std::vector<int> values;
};

// A region's members in the order of decoding, which is the reverse of elimination.
struct OrderedRegion {
  absl::Span<const int> Scope(int member) const {
    return absl::MakeConstSpan(scopes.data() + firsts[member], scopes.data() + firsts[member + 1]);
  }

  Region region;
  // For each member, the earlier ones that its table is over, the latest first.
  std::vector<int> firsts = {0};
  std::vector<int> scopes;
  double work = 0;
};

// Eliminates the smallest table first. Where that would pass `max_entries`, a well-connected member
// is left out. `places` is all -1, by variable, before and after.
OrderedRegion Order(const FloatNetwork& floats, const Region& region, double max_entries,
                    std::vector<int>& places);

}  // namespace shardwright::solver
