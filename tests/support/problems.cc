#include "tests/support/problems.h"

#include <algorithm>
#include <limits>

namespace shardwright::solver {
namespace {

TableId AddTable(Problem& problem, Random& random, int rows, int columns, bool may_forbid) {
  Table& table = problem.tables.emplace_back(Table{rows, columns});
  for (int i = 0; i < rows * columns; ++i) {
    table.entries.push_back(may_forbid && random.OneIn(12) ? kInfinity : random.Between(0, 30));
  }
  return static_cast<TableId>(problem.tables.size()) - 1;
}

// The cost and the peak of every assignment.
std::vector<std::pair<double, double>> Enumerate(const Problem& problem) {
  std::vector<std::pair<double, double>> all;
  Assignment at{std::vector<int>(problem.domains.size()),
                std::vector<uint8_t>(problem.terms.size())};
  const auto advance = [&] {
    for (size_t v = 0; v < at.values.size(); at.values[v++] = 0) {
      if (++at.values[v] < problem.domains[v]) return true;
    }
    for (size_t t = 0; t < at.options.size(); at.options[t++] = 0) {
      if (++at.options[t] < problem.terms[t].options.size()) return true;
    }
    return false;
  };
  do {
    const Solution solution(problem, at);
    all.emplace_back(solution.cost, solution.peak());
  } while (advance());
  return all;
}

int AddList(IntegerProblem& problem, std::vector<int64_t> list) {
  problem.lists.push_back(std::move(list));
  return static_cast<int>(problem.lists.size()) - 1;
}

// Small numbers, often beside large ones that hide them from a double.
class Numbers {
 public:
  explicit Numbers(Random& random)
      : random_(random),
        least_(random.OneIn(8) ? -10 : 0),
        most_(random.Pick<int>({2, 30, 1000})),
        unit_(random.OneIn(5) ? random.Pick<int64_t>({int64_t{1} << 55, kLargeUnit}) : 0) {}

  int64_t Draw() { return unit_ * random_.Between(0, 2) + random_.Between(least_, most_); }
  std::vector<int64_t> List(int size, int forbid_one_in = 0) {
    std::vector<int64_t> list(size);
    for (int64_t& entry : list) {
      entry = forbid_one_in > 0 && random_.OneIn(forbid_one_in) ? kForbiddenCost : Draw();
    }
    return list;
  }

 private:
  static constexpr int64_t kLargeUnit = std::numeric_limits<int64_t>::max() / 2 - 1000;

  Random& random_;
  int least_, most_;
  int64_t unit_;
};

std::vector<int64_t> RandomMatrix(Random& random, Numbers& costs, int rows, int columns) {
  std::vector<int64_t> matrix = costs.List(rows * columns, random.Pick<int>({0, 0, 0, 10, 3}));
  const int kind = random.Between(0, 7);
  const int shift = random.Between(0, 3);
  for (int i = 0; i < matrix.size(); ++i) {
    const int r = i / columns;
    const int c = i % columns;
    if (kind == 0 && (r + shift) % columns != c) matrix[i] = kForbiddenCost;
    if (kind == 1 && (c + shift) % rows != r) matrix[i] = kForbiddenCost;
    if (kind == 2) matrix[i] = (r + shift) % 3 * 7 + c * 2;
  }
  return matrix;
}

Exact LoadAt(const IntegerProblem& problem, const std::vector<int>& assignment, int64_t time) {
  Exact load = 0;
  for (size_t n = 0; n < assignment.size(); ++n) {
    const IntegerProblem::Node& node = problem.nodes[n];
    if (node.begin <= time && time < node.end) load += problem.lists[node.usages][assignment[n]];
  }
  return load;
}

}  // namespace

Problem RandomProblem(Random& random, int edges_per_variable) {
  Problem problem{.steps = random.Between(1, 4)};
  const int count = random.Between(2, 6);
  for (int v = 0; v < count; ++v) problem.domains.push_back(random.Between(1, 3));
  int choices = 0;
  for (int t = 0; t < count * (1 + edges_per_variable); ++t) {
    Term term{t % count, t < count ? kNoVariable : (t + random.Between(1, count - 1)) % count};
    const int rows = problem.domains[term.row];
    const int columns = term.column == kNoVariable ? 1 : problem.domains[term.column];
    for (int o = random.OneIn(4) && ++choices < 3 ? 2 : 1; o > 0; --o) {
      Option& option =
          term.options.emplace_back(Option{AddTable(problem, random, rows, columns, true)});
      const int begin = random.Between(0, problem.steps - 1);
      option.usages.push_back(
          {AddTable(problem, random, random.OneIn(4) ? 1 : rows, columns, false), begin,
           random.Between(begin, problem.steps)});
    }
    problem.terms.push_back(term);
  }
  return problem;
}

double SetLimit(Problem& problem, Random& random) {
  const std::vector<std::pair<double, double>> all = Enumerate(problem);
  const double peak = std::min(random.Pick(all).second, random.Pick(all).second);
  problem.limit = random.OneIn(6) ? kInfinity : std::max(0.0, peak - random.Between(0, 12));
  double optimum = kInfinity;
  for (const auto& [cost, own_peak] : all) {
    if (own_peak <= problem.limit) optimum = std::min(optimum, cost);
  }
  return optimum;
}

IntegerProblem RandomIntegerProblem(Random& random) {
  IntegerProblem problem;
  Numbers costs(random);
  Numbers usages(random);
  const int count = random.Between(1, 7);
  std::vector<int> sample;
  for (int n = 0; n < count; ++n) {
    const int size = random.OneIn(10) ? 1 : random.Between(2, 4);
    const int begin = random.Between(0, 3);
    problem.nodes.push_back({AddList(problem, costs.List(size, 25)),
                             AddList(problem, usages.List(size)), begin,
                             random.OneIn(4) ? begin : random.Between(begin + 1, 6)});
    sample.push_back(random.Between(0, size - 1));
  }
  for (int e = random.Between(0, 3 * count); e > 0; --e) {
    const int row = random.Between(0, count - 1);
    const int column = random.Between(0, count - 1);
    const int rows = problem.StrategyCount(row);
    const int columns = problem.StrategyCount(column);
    const bool repeat =
        !problem.edges.empty() && random.OneIn(3) &&
        std::ssize(problem.lists[problem.edges.back().costs]) == int64_t{rows} * columns;
    problem.edges.push_back({row, column,
                             repeat
                                 ? problem.edges.back().costs
                                 : AddList(problem, RandomMatrix(random, costs, rows, columns))});
  }
  Exact peak = 0;
  for (int time = 0; time < 6; ++time) peak = std::max(peak, LoadAt(problem, sample, time));
  peak = std::min<Exact>(peak - (random.OneIn(3) ? 1 : 0), std::numeric_limits<int64_t>::max());
  if (!random.OneIn(6)) problem.limit = static_cast<int64_t>(peak);
  return problem;
}

IntegerProblem Grid(Random& random, int side, int strategies) {
  IntegerProblem problem;
  const auto list = [&](int size, int most) {
    std::vector<int64_t> entries(size);
    for (int64_t& entry : entries) entry = random.Between(0, most);
    return AddList(problem, entries);
  };
  for (int n = 0; n < side * side; ++n) {
    const int begin = random.Between(0, side);
    problem.nodes.push_back({list(strategies, 1000), list(strategies, 100), begin, begin + side});
    if (n % side > 0) problem.edges.push_back({n - 1, n, list(strategies * strategies, 1000)});
    if (n >= side) problem.edges.push_back({n, n - side, list(strategies * strategies, 1000)});
  }
  problem.limit = 35 * side * side;
  return problem;
}

std::optional<Exact> CheckedCost(const IntegerProblem& problem,
                                 const std::vector<int>& assignment) {
  Exact cost = 0;
  for (size_t n = 0; n < problem.nodes.size(); ++n) {
    const IntegerProblem::Node& node = problem.nodes[n];
    cost += problem.lists[node.costs].at(assignment.at(n));
    // Usages may be negative, so the load can rise at either end of an interval.
    for (const int64_t time : {node.begin, node.end}) {
      if (problem.limit && LoadAt(problem, assignment, time) > *problem.limit) return std::nullopt;
    }
  }
  for (const IntegerProblem::Edge& edge : problem.edges) {
    const size_t columns = problem.lists[problem.nodes[edge.column].costs].size();
    cost += problem.lists[edge.costs][assignment[edge.row] * columns + assignment[edge.column]];
  }
  return cost;
}

std::optional<Exact> Optimum(const IntegerProblem& problem) {
  std::optional<Exact> best;
  std::vector<int> at(problem.nodes.size());
  const auto advance = [&] {
    for (int n = 0; n < at.size(); at[n++] = 0) {
      if (++at[n] < problem.StrategyCount(n)) return true;
    }
    return false;
  };
  do {
    const std::optional<Exact> cost = CheckedCost(problem, at);
    if (cost && (!best || *cost < *best)) best = cost;
  } while (advance());
  return best;
}

}  // namespace shardwright::solver
