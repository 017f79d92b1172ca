#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "formats/import/iopddl/read.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "strategy/solver/integer_solver.h"
#include "strategy/solver/portfolio/work.h"

namespace shardwright {
namespace {

using Clock = CallLimits::Clock;

// A better bound alone is reported only once the time has grown by this share.
constexpr double kBoundReportShare = 0.25;

void Describe(const solver::Answer& answer, v1::Solution& solution) {
  solution.set_work(answer.work / solver::kWorkPerSecond);
  if (!answer.feasible) {
    solution.set_status(v1::Solution::STATUS_INFEASIBLE);
    solution.set_least_peak_usage(solver::ToString(answer.least_peak));
    return;
  }
  solution.set_status(answer.optimal() ? v1::Solution::STATUS_OPTIMAL
                                       : v1::Solution::STATUS_FEASIBLE);
  solution.set_cost(solver::ToString(answer.cost));
  solution.set_lower_bound(solver::ToString(answer.lower_bound));
  const auto difference = static_cast<double>(answer.cost - answer.lower_bound);
  solution.set_gap(difference /
                   std::max({std::abs(static_cast<double>(answer.cost)), difference, 1.0}));
  solution.mutable_assignment()->Assign(answer.assignment.begin(), answer.assignment.end());
}

}  // namespace

absl::StatusOr<v1::Solution> LocalApi::Solve(ByteStream bytes, const v1::SolveOptions& options,
                                             const SolutionObserver& observer) {
  const Clock::time_point start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  SW_ASSIGN_OR_RETURN(const CallLimits limits, limits_.Within(options, start));
  const double budget = options.has_work_budget() ? options.work_budget() : kInfinity;
  if (!(budget >= 0)) {
    return BadInput("--work-budget is ", budget, "; give a number that is not negative");
  }
  Warnings warnings;
  SW_ASSIGN_OR_RETURN(const solver::IntegerProblem problem,
                      At("problem", ReadIopddl(std::move(bytes), warnings)));

  v1::Solution solution;
  solution.set_problem_name(Printable(problem.name));
  solution.set_node_count(static_cast<int>(problem.nodes.size()));
  solution.set_edge_count(static_cast<int>(problem.edges.size()));
  std::vector<v1::Solution::Improvement> improvements;
  const auto report = [&](const solver::Answer& answer) {
    if (!answer.optimal() && solver::ToString(answer.cost) == solution.cost() &&
        seconds() < solution.wall_seconds() * (1 + kBoundReportShare)) {
      return;
    }
    Describe(answer, solution);
    solution.set_wall_seconds(seconds());
    v1::Solution::Improvement& improvement = improvements.emplace_back();
    improvement.set_wall_seconds(solution.wall_seconds());
    improvement.set_cost(solution.cost());
    improvement.set_lower_bound(solution.lower_bound());
    observer(solution);
  };
  ThreadPool pool(limits.threads);
  const solver::SearchOptions search{.gap = options.gap(),
                                     .work_budget = budget * solver::kWorkPerSecond,
                                     .seed = options.seed(),
                                     .workers = limits.threads,
                                     .should_stop = [&] { return limits.OutOfTime(); }};
  SW_ASSIGN_OR_RETURN(const solver::Answer answer, SolveInteger(problem, search, pool, report));

  Describe(answer, solution);
  if (answer.feasible && !answer.optimal() && (limits.cancelled() || limits.hurried())) {
    warnings.push_back(DescribeEarlyAnswer());
  }
  int forbidden = 0;
  const auto count = [&](int64_t cost) { forbidden += cost == solver::kForbiddenCost ? 1 : 0; };
  if (answer.feasible) problem.ForEachCost(answer.assignment, count);
  if (forbidden > 0) warnings.push_back(DescribeForbiddenCosts(forbidden));
  solution.mutable_improvements()->Add(improvements.begin(), improvements.end());
  AddWarnings(warnings, solution);
  solution.set_wall_seconds(seconds());
  return solution;
}

}  // namespace shardwright
