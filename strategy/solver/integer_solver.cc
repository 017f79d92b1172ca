#include "strategy/solver/integer_solver.h"

#include <algorithm>
#include <ranges>

#include "base/status.h"

namespace shardwright::solver {
namespace {

// Fits if anything does, since no node's usage depends on another's strategy.
std::vector<int> Smallest(const IntegerProblem& problem) {
  std::vector<int> assignment;
  for (const IntegerProblem::Node& node : problem.nodes) {
    const bool counts = problem.limit && node.begin < node.end;
    const auto rank = [&](int s) {
      return std::pair(counts ? problem.lists[node.usages][s] : 0, problem.lists[node.costs][s]);
    };
    const auto count = static_cast<int>(problem.lists[node.costs].size());
    assignment.push_back(std::ranges::min(std::views::iota(0, count), {}, rank));
  }
  return assignment;
}

class IntegerSolver {
 public:
  IntegerSolver(const IntegerProblem& problem, const SearchOptions& options, ThreadPool& pool,
                const AnswerObserver& on_progress)
      : problem_(problem), options_(options), pool_(pool), on_progress_(on_progress) {}

  absl::StatusOr<Answer> Run() && {
    std::vector<int> smallest = Smallest(problem_);
    if (!problem_.Fits(smallest)) return Answer{.least_peak = problem_.Peak(smallest)};
    Network network = ToNetwork(problem_);
    const Exact cost = problem_.Cost(smallest);
    answer_ = {true, std::move(smallest), cost, network.constant};
    on_progress_(answer_);
    // Forbidden costs tie most nodes together, so the search first takes them at their word. If
    // nothing is found, it accepts those that reducing shows to be unavoidable, and at last all.
    const Exact floor = network.constant;
    if (Open()) Search(std::move(network), floor + kForbiddenCost / 2);
    if (Open()) {
      const std::optional<Reduced> reduced =
          Reduce(ToNetwork(problem_), answer_.cost, options_.reductions, options_.should_stop);
      Note({.cost = answer_.cost, .bound = reduced ? reduced->network.constant : answer_.cost});
      if (reduced && reduced->network.constant >= floor + kForbiddenCost / 2 && Open()) {
        Search(ToNetwork(problem_), reduced->network.constant + kForbiddenCost / 2);
      }
    }
    if (Open()) Search(ToNetwork(problem_), answer_.cost);
    SW_RETURN_IF_ERROR(status_);
    return std::move(answer_);
  }

 private:
  bool Open() const {
    return status_.ok() && !WithinGap(answer_.cost, answer_.lower_bound, options_.gap) &&
           answer_.work < options_.work_budget && !options_.should_stop();
  }

  void Search(Network network, Exact cutoff) {
    SearchOptions own = options_;
    own.work_budget -= answer_.work;
    own.should_stop = [&] { return !status_.ok() || options_.should_stop(); };
    const SearchState state = SearchNetwork(
        std::move(network), std::min(cutoff, answer_.cost), own, pool_,
        /*patient=*/cutoff >= answer_.cost, [&](const SearchState& now) { Note(now); });
    answer_.work += state.work;
    Note(state);
  }

  void Note(const SearchState& state) {
    const bool cheaper = state.best && state.cost < answer_.cost;
    if (cheaper && (problem_.Cost(*state.best) != state.cost || !problem_.Fits(*state.best))) {
      status_ = absl::InternalError("a solution does not hold on the original problem");
    }
    if (!status_.ok() || (!cheaper && state.bound <= answer_.lower_bound)) return;
    if (cheaper) std::tie(answer_.assignment, answer_.cost) = std::tie(*state.best, state.cost);
    answer_.lower_bound = std::max(answer_.lower_bound, state.bound);
    if (answer_.lower_bound > answer_.cost) {
      status_ = absl::InternalError("the lower bound is above a solution's cost");
      return;
    }
    on_progress_(answer_);
  }

  const IntegerProblem& problem_;
  const SearchOptions& options_;
  ThreadPool& pool_;
  const AnswerObserver& on_progress_;
  Answer answer_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Answer> SolveInteger(const IntegerProblem& problem, const SearchOptions& options,
                                    ThreadPool& pool, const AnswerObserver& on_progress) {
  SW_RETURN_IF_ERROR(problem.Validate());
  return IntegerSolver(problem, options, pool, on_progress).Run();
}

}  // namespace shardwright::solver
