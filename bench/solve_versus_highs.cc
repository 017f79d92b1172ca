// Solves one IOPDDL problem with our solver and then with HiGHS, and prints one JSON object. Both
// start from the problem in memory. HiGHS gets it with forbidden strategies dropped and ties
// merged, and with a memory row only for the time steps that its earlier solutions overfilled.
// Usage: solve_versus_highs PROBLEM HIGHS_SECONDS
#include <glog/logging.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "base/machine.h"
#include "bench/integer_programme.h"
#include "formats/import/iopddl/read.h"
#include "strategy/solver/integer_solver.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;
using solver::Exact;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// The limit is the largest capacity; a term that holds the difference gives each step its own.
solver::Problem ToProblem(const solver::Network& network) {
  solver::Problem problem{.steps = static_cast<int>(network.capacities.size()),
                          .limit = static_cast<double>(std::ranges::max(network.capacities))};
  const auto add_table = [&](int rows, const std::vector<Exact>& entries) {
    solver::Table& table =
        problem.tables.emplace_back(rows, static_cast<int>(entries.size()) / rows);
    for (const Exact entry : entries) {
      table.entries.push_back(entry < solver::kNever ? static_cast<double>(entry) : kInfinity);
    }
    return static_cast<int>(problem.tables.size()) - 1;
  };
  for (const auto& matrix : network.matrices) add_table(matrix.rows, matrix.entries);
  for (const auto& edge : network.edges) {
    problem.terms.push_back({edge.row, edge.column, {solver::Option{edge.matrix}}});
  }
  const auto add_variable = [&](const solver::Network::Variable& variable) {
    solver::Option option{add_table(variable.size(), variable.costs)};
    for (const auto& piece : variable.pieces) {
      option.usages.push_back({add_table(variable.size(), piece.usages), piece.begin, piece.end});
    }
    problem.terms.push_back(
        {static_cast<int>(problem.domains.size()), solver::kNoVariable, {option}});
    problem.domains.push_back(variable.size());
  };
  std::ranges::for_each(network.variables, add_variable);
  solver::Network::Variable filler{.costs = {0}};
  for (int s = 0; s < problem.steps; ++s) {
    filler.pieces.push_back(
        {s, s + 1, {static_cast<Exact>(problem.limit) - network.capacities[s]}});
  }
  add_variable(filler);
  return problem;
}

void Compare(const std::string& path, double highs_limit) {
  Warnings warnings;
  const solver::IntegerProblem given =
      ReadIopddl(OpenFile(path, kMaxProblemBytes).value(), warnings).value();
  ThreadPool pool(PermittedCores());
  const Clock::time_point start = Clock::now();
  double reached = 0;
  Exact cost = solver::kNever;
  const auto note = [&](const solver::Answer& answer) {
    if (std::exchange(cost, answer.cost) != answer.cost) reached = SecondsSince(start);
  };
  CHECK(solver::SolveInteger(given, {.workers = PermittedCores()}, pool, note).value().optimal());
  const double proved = SecondsSince(start);

  const solver::Reductions only_ties{.oversized = false,
                                     .dominated = false,
                                     .separable_edges = false,
                                     .slack_steps = false,
                                     .peeling = false};
  const solver::Network merged =
      solver::Reduce(solver::ToNetwork(given), solver::kForbiddenCost / 2, only_ties,
                     [] { return false; })
          .value()
          .network;
  const solver::Problem problem = ToProblem(merged);
  std::vector<int> steps;
  double highs_seconds = 0;
  double highs_reached = 0;
  double highs_cost = 0;
  while (highs_cost == 0 && highs_seconds < highs_limit) {
    const HighsOutcome outcome = SolveWithHighs(
        problem, steps,
        {.time_limit_seconds = highs_limit - highs_seconds, .usage_scale = 1e3 / problem.limit});
    highs_reached = highs_seconds + outcome.seconds_to_best;
    highs_seconds += outcome.seconds;
    if (outcome.values.empty()) break;
    const solver::Solution solution(problem,
                                    {outcome.values, std::vector<uint8_t>(problem.terms.size())});
    if (solution.peak() > problem.limit) {
      steps.push_back(solution.peak_step);
    } else {
      highs_cost = solution.cost + static_cast<double>(merged.constant);
    }
  }
  std::printf(
      R"({"cost": %s, "reached": %g, "proved": %g, "highs_cost": %.0f, "highs_reached": %g, )"
      R"("highs_ended": %g, "rows": %zu})"
      "\n",
      solver::ToString(cost).c_str(), reached, proved, highs_cost, highs_reached, highs_seconds,
      steps.size());
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) try {
  CHECK_EQ(argc, 3) << "usage: solve_versus_highs PROBLEM HIGHS_SECONDS";
  shardwright::Compare(argv[1], std::strtod(argv[2], nullptr));
  std::fflush(stdout);
  std::_Exit(0);
} catch (const std::exception& error) {
  LOG(FATAL) << error.what();
}
