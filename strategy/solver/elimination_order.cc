#include "strategy/solver/elimination_order.h"

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <queue>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "strategy/solver/interner.h"

namespace shardwright::solver {
namespace {

// Variables, joined where a factor mentions both. An edge counts those factors.
using CostGraph =
    boost::adjacency_list<boost::setS, boost::vecS, boost::undirectedS, boost::no_property, int>;

// Beyond this many neighbours, variables are not ranked among themselves.
constexpr size_t kManyNeighbours = 24;

// SplitMix64's finalizer. Unlike absl::Hash, it is the same in every run.
uint64_t Mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Whether each variable has a twin: another with the same tables around it.
std::vector<bool> FindRepeated(const Problem& problem) {
  std::vector<uint64_t> colours(problem.domains.size());
  for (const Term& term : problem.terms) {
    const uint64_t table = term.options[0].cost;
    colours[term.row] += Mix(2 * table + 1);
    if (term.column != kNoVariable) colours[term.column] += Mix(2 * table + 2);
  }
  absl::flat_hash_map<uint64_t, int> counts;
  for (const uint64_t colour : colours) ++counts[colour];
  std::vector<bool> repeated;
  repeated.reserve(colours.size());
  for (const uint64_t colour : colours) repeated.push_back(counts[colour] > 1);
  return repeated;
}

Scope Union(const Scope& a, const Scope& b) {
  Scope both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  return both;
}

class Scheduler {
 public:
  Scheduler(const Problem& problem, double max_entries, uint64_t seed)
      : problem_(problem),
        max_entries_(max_entries),
        seed_(seed),
        graph_(problem.domains.size()),
        repeated_(FindRepeated(problem)),
        variables_(problem.domains.size()) {}

  Schedule Run() {
    for (const Term& term : problem_.terms) {
      Scope scope;
      for (const int v : {std::min(term.row, term.column), std::max(term.row, term.column)}) {
        if (v != kNoVariable && problem_.domains[v] > 1) scope.push_back(v);
      }
      AddFactor(std::move(scope));
    }
    for (int v = 0; v < variables_.size(); ++v) {
      if (problem_.domains[v] > 1) Enqueue(v);
    }
    while (!queue_.empty()) {
      const Rank rank = queue_.top();
      queue_.pop();
      const int v = std::get<int>(rank);
      if (!variables_[v].eliminated && rank == variables_[v].rank) Eliminate(v);
    }
    return std::move(schedule_);
  }

  double wide_entries() const { return wide_entries_; }

 private:
  // Too large; neighbours; unrepeated; generation, or chance; table entries; the variable.
  using Rank = std::tuple<bool, size_t, bool, uint64_t, double, int>;

  struct Variable {
    std::vector<int> factors;
    uint64_t generation = 0;  // The longest chain of buckets behind its factors.
    Rank rank;
    bool eliminated = false;
  };

  double Entries(const Scope& scope) const {
    double entries = 1;
    for (const int v : scope) entries *= problem_.domains[v];
    return entries;
  }

  void Join(const Scope& scope, int change) {
    for (size_t i = 0; i < scope.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        const auto edge = add_edge(scope[i], scope[j], 0, graph_).first;
        graph_[edge] += change;
        if (graph_[edge] == 0) remove_edge(edge, graph_);
      }
    }
  }

  void AddFactor(Scope scope) {
    for (const int v : scope) variables_[v].factors.push_back(static_cast<int>(consumed_.size()));
    Join(scope, 1);
    consumed_.push_back(false);
    schedule_.scopes.push_back(std::move(scope));
  }

  void Enqueue(int v) {
    const size_t degree = std::min(out_degree(v, graph_), kManyNeighbours);
    double entries = degree == kManyNeighbours ? kInfinity : 1;
    for (auto [next, end] = adjacent_vertices(v, graph_); next != end && entries < kInfinity;
         ++next) {
      entries *= problem_.domains[*next];
    }
    Variable& own = variables_[v];
    if (degree > 2 && entries > max_entries_) {
      own.rank = {true, degree, false, seed_ == 0 ? 0 : Mix(seed_ + Mix(v)), entries, v};
    } else {
      own.rank = {false,         std::max<size_t>(degree, 2),
                  !repeated_[v], repeated_[v] ? own.generation : 0,
                  entries,       v};
    }
    queue_.push(own.rank);
  }

  void Eliminate(int v) {
    Variable& own = variables_[v];
    own.eliminated = true;
    std::erase_if(own.factors, [&](int f) { return consumed_[f]; });
    std::ranges::stable_sort(own.factors, std::greater(),
                             [&](int f) { return schedule_.scopes[f].size(); });
    std::vector<std::pair<Bucket, Scope>> buckets;
    for (const int f : own.factors) {
      consumed_[f] = true;
      Join(schedule_.scopes[f], -1);
      Scope others = schedule_.scopes[f];
      others.erase(std::ranges::find(others, v));
      auto home = std::ranges::find_if(buckets, [&](const auto& bucket) {
        const Scope both = Union(bucket.second, others);
        return both.size() <= 2 || Entries(both) <= max_entries_;
      });
      if (home == buckets.end()) home = buckets.insert(home, {Bucket{v}, Scope()});
      home->first.factors.push_back(f);
      home->second = Union(home->second, others);
    }
    if (buckets.empty()) buckets.emplace_back(Bucket{v}, Scope());
    if (buckets.size() > 1) schedule_.split.push_back(v);
    for (auto& [bucket, scope] : buckets) {
      if (scope.size() > 2) wide_entries_ += Entries(scope);
      schedule_.buckets.push_back(std::move(bucket));
      AddFactor(scope);
    }
    for (const auto& [bucket, scope] : buckets) {
      for (const int other : scope) {
        variables_[other].generation = std::max(variables_[other].generation, own.generation + 1);
        Enqueue(other);
      }
    }
  }

  const Problem& problem_;
  double max_entries_;
  uint64_t seed_;
  CostGraph graph_;
  std::vector<bool> repeated_, consumed_;
  std::vector<Variable> variables_;
  std::priority_queue<Rank, std::vector<Rank>, std::greater<>> queue_;
  Schedule schedule_;
  double wide_entries_ = 0;
};

void NumberForms(const Problem& problem, Schedule& schedule) {
  Interner<size_t> forms;
  std::vector<size_t> form;
  for (size_t result = problem.terms.size(); Bucket& bucket : schedule.buckets) {
    Scope variables = schedule.scopes[result++];
    variables.push_back(bucket.variable);
    form = {variables.size()};
    for (const int v : variables) {
      form.push_back(problem.domains[v]);
      for (const int f : bucket.factors) form.push_back(Stride(problem, schedule.scopes[f], v));
    }
    bucket.form = forms.Add(form);
  }
}

}  // namespace

size_t Stride(const Problem& problem, const Scope& scope, int variable) {
  size_t stride = 1;
  for (auto v = scope.rbegin(); v != scope.rend(); stride *= problem.domains[*v++]) {
    if (*v == variable) return stride;
  }
  return 0;
}

Schedule MakeSchedule(const Problem& problem, const ScheduleOptions& options) {
  for (double max_entries = options.max_table_entries;; max_entries /= 8) {
    Scheduler scheduler(problem, max_entries, options.seed);
    Schedule schedule = scheduler.Run();
    if (scheduler.wide_entries() > options.max_total_entries) continue;
    NumberForms(problem, schedule);
    return schedule;
  }
}

}  // namespace shardwright::solver
