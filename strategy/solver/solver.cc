#include "strategy/solver/solver.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <numeric>

#include "strategy/solver/lagrangian.h"
#include "strategy/solver/master_problem.h"
#include "strategy/solver/portfolio/search.h"
#include "strategy/solver/splice.h"

namespace shardwright::solver {
namespace {

constexpr int kMaxPassesPerNode = 60;
// On a wide graph, mini-buckets get this many passes to settle the matter.
constexpr int kMaxFirstWidePasses = 3;
// Going 1% over the limit first costs this many percent, then more while nothing fits.
constexpr double kFirstPenalty = 0.25;
constexpr double kPenaltyGrowth = 8;
// At the highest penalty, this share over the limit costs more than the dearest solution.
constexpr double kSmallestProvedExcess = 1e-3;
constexpr size_t kMaxSplicedSolutions = 4;
constexpr int kMaxStaleRounds = 2;
// One portfolio search gets these shares of the gap and of the work budget.
constexpr double kWideGapShare = 0.5;
constexpr double kWideWorkShare = 0.25;

using SolutionPtr = std::shared_ptr<const Solution>;

// A part of the search space, and what is known of it.
struct Node {
  Restrictions restrictions;
  double bound = 0;
  Multipliers multipliers;
  std::vector<SolutionPtr> solutions;  // After bounding: the master problem's, heaviest first.
  std::optional<Assignment> last;      // What the last pass decoded, legal or not.
};

double Sum(const Multipliers& multipliers) {
  return std::accumulate(
      multipliers.begin(), multipliers.end(), 0.0,
      [](double sum, const Multiplier& multiplier) { return sum + multiplier.value; });
}

// No solution costs more.
double CostCeiling(const Problem& problem) {
  std::vector<double> largest(problem.tables.size(), -1);
  double ceiling = 0;
  for (const Term& term : problem.terms) {
    double own = 0;
    for (const Option& option : term.options) {
      double& known = largest[option.cost];
      if (known < 0) {
        known = 0;
        for (const double entry : problem.tables[option.cost].entries) {
          if (entry < kInfinity) known = std::max(known, entry);
        }
      }
      own = std::max(own, known);
    }
    ceiling += own;
  }
  return ceiling > 0 ? ceiling : 1;
}

class Search {
 public:
  Search(const Problem& problem, const SolveOptions& options, ThreadPool& pool)
      : problem_(problem),
        options_(options),
        pool_(pool),
        schedule_(MakeSchedule(problem, options.schedule)),
        splicer_(problem),
        ceiling_(CostCeiling(problem)),
        grain_(std::ldexp(1.0, std::ilogb(ceiling_) - 50)) {}

  SolveResult Run() && {
    Node root{.multipliers = options_.multipliers};
    for (const Multiplier& multiplier : root.multipliers) steps_.push_back(multiplier.step);
    Bound(root, &schedule_, schedule_.exact() ? kMaxPassesPerNode : kMaxFirstWidePasses);
    if (!schedule_.exact() && !Closed(root.bound) && !Spent()) Bound(root, nullptr);
    result_.multipliers = root.multipliers;
    result_.exact = schedule_.exact();
    if (!schedule_.exact() && !Closed(root.bound)) ImproveWide(root);
    result_.lower_bound = std::min(Branch(std::move(root)), BestCost());
    return std::move(result_);
  }

 private:
  double BestCost() const { return result_.best ? result_.best->cost : kInfinity; }
  bool Spent() const { return result_.work >= options_.work_budget || options_.should_stop(); }
  // The bound that ends the search.
  double Enough() const {
    return std::min(BestCost(), options_.cutoff) * (1 - std::max(options_.gap, kOptimalGap));
  }
  bool Closed(double bound) const { return bound >= Enough(); }

  void Offer(const Solution& solution) {
    if (solution.peak() <= problem_.limit && solution.cost < BestCost()) result_.best = solution;
    if (!result_.smallest || solution.peak() < result_.smallest->peak()) {
      result_.smallest = solution;
    }
  }

  // Solves the node at `multipliers`: by elimination, or without a schedule by the portfolio
  // search. Returns whether that met a new solution.
  bool Pass(Node& node, const Schedule* schedule, const Multipliers& multipliers) {
    LagrangianProblem relaxed(problem_, multipliers, node.restrictions, grain_, pool_);
    // High multipliers make sums too large to be exact; allow for their rounding.
    const double weighted_limit =
        multipliers.empty() ? 0 : Sum(multipliers) * problem_.limit * (1 + 1e-12);
    std::optional<LagrangianResult> pass =
        schedule != nullptr ? Eliminate(std::move(relaxed), *schedule, pool_, options_.should_stop)
                            : SearchWide(relaxed, weighted_limit);
    if (!pass) return false;
    result_.work += pass->work;
    double bound = pass->least - weighted_limit;
    if (bound > ceiling_) bound = kInfinity;
    if (bound > node.bound) {
      node.bound = bound;
      node.multipliers = multipliers;
    }
    if (pass->least == kInfinity || !pass->assignment) return false;
    node.last = pass->assignment;
    auto solution = std::make_shared<const Solution>(problem_, *std::move(pass->assignment));
    if (solution->cost == kInfinity) return false;
    Offer(*solution);
    const auto same = [&](const SolutionPtr& s) { return s->assignment == solution->assignment; };
    if (std::ranges::any_of(node.solutions, same)) return false;
    node.solutions.push_back(std::move(solution));
    return true;
  }

  LagrangianResult SearchWide(const LagrangianProblem& relaxed, double weighted_limit) {
    return SearchLagrangian(relaxed, weighted_limit, Enough(),
                            {.gap = std::max(options_.gap, kOptimalGap) * kWideGapShare,
                             .work_budget = std::min(options_.work_budget * kWideWorkShare,
                                                     options_.work_budget - result_.work),
                             .seed = options_.schedule.seed,
                             .should_stop = options_.should_stop},
                            pool_);
  }

  static std::vector<SolutionPtr> Support(const Node& node, const MasterSolution& master) {
    std::multimap<double, SolutionPtr, std::greater<>> by_weight;
    for (size_t i = 0; i < master.weights.size(); ++i) {
      if (master.weights[i] > 0) by_weight.emplace(master.weights[i], node.solutions[i]);
    }
    std::vector<SolutionPtr> support;
    for (const auto& [weight, solution] : by_weight) support.push_back(solution);
    return support;
  }

  void Splice(std::vector<SolutionPtr> solutions) {
    solutions.resize(std::min(solutions.size(), kMaxSplicedSolutions));
    if (result_.best) solutions.push_back(std::make_shared<const Solution>(*result_.best));
    for (const SolutionPtr& head : solutions) {
      for (const SolutionPtr& tail : solutions) {
        if (head == tail) continue;
        if (const auto joined = splicer_.Best(*head, *tail, BestCost())) Offer(*joined);
      }
    }
  }

  // Raises the node's bound as far as multipliers can, by column generation.
  void Bound(Node& node, const Schedule* schedule, int max_passes = kMaxPassesPerNode) {
    const double usage_unit = std::max(problem_.limit, 1.0);
    const double max_penalty = ceiling_ / (kSmallestProvedExcess * usage_unit);
    Multipliers multipliers = node.multipliers;
    double penalty = 0;
    std::vector<SolutionPtr> support;
    for (int pass = 0; pass < max_passes; ++pass) {
      const bool fresh = Pass(node, schedule, multipliers);
      if (node.solutions.empty() || Closed(node.bound) || problem_.limit == kInfinity) break;
      std::vector<const Solution*> known;
      known.reserve(node.solutions.size());
      for (const SolutionPtr& solution : node.solutions) known.push_back(solution.get());
      if (pass == 0) {
        penalty = std::max({2 * Sum(multipliers), kFirstPenalty * known[0]->cost / usage_unit,
                            1e-12 * max_penalty});
      }
      const MasterSolution master =
          SolveMasterProblem(known, problem_.limit, std::min(penalty, max_penalty), steps_);
      support = Support(node, master);
      if (master.fits && options_.splice) Splice(support);
      const bool converged =
          (pass > 0 && !fresh) ||
          master.value - node.bound <= master.value * std::max(options_.gap / 16, kOptimalGap / 4);
      if (Closed(node.bound) || Spent() ||
          (converged && (master.fits || penalty > max_penalty * kPenaltyGrowth))) {
        break;
      }
      if (!master.fits) penalty *= kPenaltyGrowth;
      multipliers = master.multipliers;
    }
    if (!support.empty()) node.solutions = std::move(support);
  }

  // Holds the split variables at their values in the best solution, which makes elimination exact
  // for all the others. Each round splits different ones.
  void ImproveWide(const Node& root) {
    ScheduleOptions varied = options_.schedule;
    for (int stale = 0; stale < kMaxStaleRounds && result_.smallest && !Spent(); ++varied.seed) {
      const Schedule schedule = MakeSchedule(problem_, varied);
      const Solution from = result_.best ? *result_.best : *result_.smallest;
      Node node{.multipliers = root.multipliers};
      for (const int v : schedule.split) {
        node.restrictions.push_back({Restriction::kVariable, v, from.assignment.values[v], true});
      }
      Bound(node, &schedule);
      if (Closed(root.bound)) return;
      const bool better = from.peak() <= problem_.limit
                              ? BestCost() < from.cost * (1 - options_.gap / 4)
                              : result_.smallest->peak() < from.peak();
      stale = better ? 0 : stale + 1;
    }
  }

  // A choice that the node's leading solution makes and that is still open, to be tried both ways.
  // It is, in order of preference: a variable that the schedule splits; where the two leading
  // solutions differ most in weighted usage; the heaviest weighted user, if there is only one.
  // Nothing if every choice is settled.
  std::optional<Restriction> ChooseBranch(const Node& node) const {
    const Assignment& leading = node.solutions.empty() ? *node.last : node.solutions[0]->assignment;
    const Assignment& rival = node.solutions.size() > 1 ? node.solutions[1]->assignment : leading;
    using enum Restriction::Subject;
    std::map<std::pair<Restriction::Subject, int>, Restrictions> by_subject;
    for (const Restriction& r : node.restrictions) by_subject[{r.subject, r.index}].push_back(r);

    std::optional<Restriction> best;
    std::tuple<bool, bool, double> best_score;
    const auto consider = [&](Restriction::Subject subject, int index, bool split, double weight) {
      const bool is_term = subject == kTerm;
      const int choice = is_term ? leading.options[index] : leading.values[index];
      const bool differs = choice != (is_term ? rival.options[index] : rival.values[index]);
      const std::tuple score(split, differs, weight);
      if (best && score <= best_score) return;
      const int size = is_term ? static_cast<int>(problem_.terms[index].options.size())
                               : problem_.domains[index];
      const Restrictions& own = by_subject[{subject, index}];
      int open = 0;
      for (int c = 0; c < size && open < 2; ++c) {
        open += std::ranges::all_of(own, [&](const Restriction& r) { return r.Allows(c); }) ? 1 : 0;
      }
      if (open < 2) return;
      best = {subject, index, choice, true};
      best_score = score;
    };
    const auto weighted_usage = [&](const Assignment& assignment, int term) {
      double sum = 0;
      for (const Usage& usage : assignment.OptionOf(problem_, term).usages) {
        sum +=
            MultiplierOf(usage, node.multipliers) * assignment.Entry(problem_, term, usage.table);
      }
      return sum;
    };
    for (const int v : schedule_.split) consider(kVariable, v, true, 0);
    for (int t = 0; t < problem_.terms.size(); ++t) {
      const double own = weighted_usage(leading, t);
      const double weight = &leading == &rival ? own : std::abs(own - weighted_usage(rival, t));
      const Term& term = problem_.terms[t];
      consider(kVariable, term.row, false, weight);
      if (term.column != kNoVariable) consider(kVariable, term.column, false, weight);
      if (term.options.size() > 1) consider(kTerm, t, false, weight);
    }
    return best;
  }

  // Best-first branch and bound. Returns the least bound of all the leaves.
  double Branch(Node root) {
    const double last_work = result_.work + options_.branching_budget;
    std::multimap<double, Node> open;
    open.emplace(root.bound, std::move(root));
    while (!open.empty() && !Closed(open.begin()->first) && !Spent() && result_.work < last_work) {
      const Node node = std::move(open.extract(open.begin()).mapped());
      if (!node.last) return node.bound;  // It was cut short.
      std::optional<Restriction> branch = ChooseBranch(node);
      if (!branch) continue;  // It holds one assignment, and that has been offered.
      for (const bool equal : {true, false}) {
        branch->equal = equal;
        Node child{node.restrictions, node.bound, node.multipliers};
        child.restrictions.push_back(*branch);
        std::ranges::copy_if(node.solutions, std::back_inserter(child.solutions),
                             [&](const SolutionPtr& s) { return branch->Allows(s->assignment); });
        Bound(child, &schedule_);
        open.emplace(child.bound, std::move(child));
      }
    }
    return open.empty() ? kInfinity : open.begin()->first;
  }

  const Problem& problem_;
  const SolveOptions& options_;
  ThreadPool& pool_;
  Schedule schedule_;
  Splicer splicer_;
  double ceiling_, grain_;
  std::vector<int> steps_;  // Those that have been found to bind.
  SolveResult result_;
};

}  // namespace

SolveResult Solve(const Problem& problem, const SolveOptions& options, ThreadPool& pool) {
  return Search(problem, options, pool).Run();
}

}  // namespace shardwright::solver
