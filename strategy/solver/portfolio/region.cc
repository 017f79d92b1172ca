#include "strategy/solver/portfolio/region.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <ranges>

#include "absl/container/inlined_vector.h"
#include "strategy/solver/portfolio/work.h"

namespace shardwright::solver {
namespace {

using Members = absl::InlinedVector<int, 12>;

class Orderer {
 public:
  Orderer(const FloatNetwork& floats, const Region& region, std::vector<int>& places)
      : region_(region), members_(region.size()), marks_(region.size(), -1) {
    for (int i = 0; i < region.size(); ++i) {
      places[region.variables[i]] = i;
      members_[i].bits = static_cast<int>(std::log2(region.Candidates(i).size()) * kPerBit);
    }
    for (int i = 0; i < region.size(); ++i) {
      for (const FloatNetwork::Arc& arc : floats.ArcsOf(region.variables[i])) {
        if (places[arc.other] >= 0) Link(i, places[arc.other]);
      }
      steps_ += static_cast<double>(floats.ArcsOf(region.variables[i]).size());
      queue_.emplace(members_[i].table_bits, i);
    }
    for (const int v : region.variables) places[v] = -1;
  }

  OrderedRegion Run(double max_entries) && {
    const int max_bits = static_cast<int>(std::log2(max_entries) * kPerBit);
    std::vector<int> order;
    while (!queue_.empty()) {
      const auto [bits, i] = queue_.top();
      Member& own = members_[i];
      if (own.gone || bits != own.table_bits) {
        queue_.pop();
      } else if (bits > max_bits) {
        Remove(*std::ranges::max_element(own.neighbours, {},
                                         [&](int j) { return members_[j].table_bits; }),
               false);
      } else {
        order.push_back(i);
        Remove(i, true);
      }
    }
    OrderedRegion result{.work = kWorkPerOrderStep * steps_};
    std::vector<int> numbers(region_.size(), -1);
    for (const int i : std::views::reverse(order)) {
      numbers[i] = result.region.size();
      result.region.Add(region_.variables[i], region_.Candidates(i));
      for (const int j : members_[i].neighbours) {
        if (numbers[j] >= 0) result.scopes.push_back(numbers[j]);
      }
      std::sort(result.scopes.begin() + result.firsts.back(), result.scopes.end(), std::greater());
      result.firsts.push_back(static_cast<int>(result.scopes.size()));
    }
    return result;
  }

 private:
  static constexpr double kPerBit = 64;  // Sizes are kept as logarithms in fixed point.

  struct Member {
    Members neighbours;
    int bits = 0, table_bits = 0;
    bool gone = false;
  };

  void Link(int from, int to) {
    members_[from].neighbours.push_back(to);
    members_[from].table_bits += members_[to].bits;
  }

  void Remove(int i, bool join_neighbours) {
    Member& own = members_[i];
    own.gone = true;
    for (const int j : own.neighbours) {
      Member& other = members_[j];
      *std::ranges::find(other.neighbours, i) = other.neighbours.back();
      other.neighbours.pop_back();
      other.table_bits -= own.bits;
      if (join_neighbours && own.neighbours.size() > 1) {
        marks_[j] = ++stamp_;
        for (const int k : other.neighbours) marks_[k] = stamp_;
        for (const int k : own.neighbours) {
          if (marks_[k] != stamp_) Link(j, k);
        }
      }
      queue_.emplace(other.table_bits, j);
      steps_ += 20 + static_cast<double>(other.neighbours.size()) / 4;
    }
  }

  const Region& region_;
  std::vector<Member> members_;
  std::vector<int> marks_;
  int stamp_ = 0;
  std::priority_queue<std::pair<int, int>, std::vector<std::pair<int, int>>, std::greater<>> queue_;
  double steps_ = 0;
};

}  // namespace

OrderedRegion Order(const FloatNetwork& floats, const Region& region, double max_entries,
                    std::vector<int>& places) {
  return Orderer(floats, region, places).Run(max_entries);
}

}  // namespace shardwright::solver
