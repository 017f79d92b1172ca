#include "strategy/planner.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/status.h"
#include "costmodel/comp_op_cost.h"
#include "costmodel/routes.h"
#include "strategy/cost_graph.h"
#include "strategy/solver/solver.h"

namespace shardwright {
namespace {

// In the solver's units, of which a core does about 10^10 a second.
constexpr double kWorkBudget = 2e11;
constexpr double kMeshWorkBudget = 4e10;
constexpr double kBranchingBudget = 1e10;  // For all meshes together.
constexpr double kFewestBranches = 10;  // A mesh too costly for so many is not worth branching on.

// Meshes that are searched at once, by rank. They do not see each other's results, so the plan does
// not depend on the threads; and few large cost graphs are in memory together.
constexpr std::array<size_t, kMaxListedAxes + 1> kWaveSize = {0, 1, 4, 2, 1};

// How often the limit is lowered when the evaluator finds a higher peak than the search did.
constexpr int kMaxTightenings = 3;

struct Candidate {
  MeshChoice mesh;
  bool searched = false;
  double objective = kInfinity;
  double bound = 0;
  double work = 0;  // Of its last search.
};

// What one search of one mesh gave.
struct Attempt {
  absl::Status status;
  std::optional<PricedSharding> plan;  // Only if it may be the best so far.
  double objective = kInfinity;
  double bound = 0;
  solver::Prices prices;
  bool exact = true;
  bool few_runs = false;
  double work = 0;
};

// A bound on any mesh: the matrix products, shared perfectly among the devices.
double ComputeFloor(const Job& job) {
  const Fabric fabric(job.cluster, Mesh::Of({job.cluster.devices()}));
  std::vector<double> by_rule;
  by_rule.reserve(job.model.rules.size());
  for (const Rule& rule : job.model.rules) {
    by_rule.push_back(rule.contracts() ? CompOpCost(rule, {}, fabric).seconds() : 0);
  }
  double seconds = 0;
  for (const int rule : job.model.rule_of) seconds += by_rule[rule];
  return seconds / static_cast<double>(job.cluster.devices());
}

class Planner {
 public:
  Planner(const Job& job, const PlannerOptions& options, Pins pins)
      : job_(job), options_(options), pins_(std::move(pins)), pool_(options.threads) {}

  absl::StatusOr<PlannerResult> Run() && {
    SW_RETURN_IF_ERROR(ListCandidates());
    SW_ASSIGN_OR_RETURN(baselines_,
                        PriceBaselines(job_, options_.mesh, pool_, [&] { return OutOfTime(); }));
    for (const Baseline& baseline : baselines_) {
      if (pins_.HoldIn(job_.model, baseline.priced.sharding)) Offer(baseline.priced);
    }
    if (best_) ReportProgress();
    for (int rank = 1; rank <= kMaxListedAxes; ++rank) {
      const std::vector<Candidate*> order = ByPromise(rank);
      for (size_t first = 0; first < order.size() && !Spent(); first += kWaveSize[rank]) {
        SW_RETURN_IF_ERROR(
            SearchWave(absl::MakeConstSpan(order).subspan(first, kWaveSize[rank]), 0));
      }
    }
    SW_RETURN_IF_ERROR(CloseGaps());
    if (!best_ && options_.cancelled()) return absl::CancelledError("the search was cancelled");
    if (!best_) {
      return first_refusal_.ok() ? BadInput("the pins cannot hold together") : first_refusal_;
    }
    PlannerResult result = Finish();
    if (const Candidate* chosen = options_.keep_cost_graph ? BestCandidate() : nullptr) {
      SW_ASSIGN_OR_RETURN(result.cost_graph, Build(chosen->mesh));
    }
    return result;
  }

 private:
  bool OutOfTime() const {
    return options_.cancelled() || std::chrono::steady_clock::now() >= options_.deadline;
  }
  // Without any plan to return, the search goes on whatever the time.
  bool ShouldStop() const { return best_ ? OutOfTime() : options_.cancelled(); }
  bool Spent() const { return ShouldStop() || (best_ && work_ >= kWorkBudget); }
  double BestSeconds() const {
    return best_ && best_->evaluation.fits ? best_->evaluation.step_seconds() : kInfinity;
  }

  const Candidate* BestCandidate() const {
    const Candidate* best = nullptr;
    for (const Candidate& c : candidates_) {
      if (c.searched && (best == nullptr || c.objective < best->objective)) best = &c;
    }
    return best;
  }

  // A small batch fills only the outer axes, and a coarsening must not merge those with the rest.
  bool InputsArriveAlike(const MeshChoice& mesh) const {
    return std::ranges::all_of(job_.model.graph.tensors, [&](const Tensor& tensor) {
      return !tensor.batched() ||
             mesh.Lift(ArrivalLayout(tensor, mesh.searched)) == ArrivalLayout(tensor, mesh.target);
    });
  }

  // Of a searched mesh. Four are searched only if the user gives exactly those.
  int MostAxes() const {
    const bool listed =
        options_.mesh && CoarseningsOfRank(*options_.mesh, kMaxListedAxes + 1).empty();
    return listed ? kMaxListedAxes : kLeanAxes;
  }

  absl::Status ListCandidates() {
    const int pinned = pins_.rank();
    if (options_.mesh && pinned != 0 && pinned != options_.mesh->rank()) {
      return BadInput("a pin cannot hold: it has ", pinned, " placements, but mesh ",
                      options_.mesh->ToString(), " has ", options_.mesh->rank(), " axes");
    }
    for (int rank = 1; rank <= MostAxes(); ++rank) {
      if (!options_.mesh && pinned != 0 && pinned != rank) continue;
      for (MeshChoice& mesh : options_.mesh ? CoarseningsOfRank(*options_.mesh, rank)
                                            : MeshesOfRank(job_.cluster.devices(), rank)) {
        if (InputsArriveAlike(mesh)) candidates_.push_back({std::move(mesh)});
      }
    }
    if (!candidates_.empty()) return absl::OkStatus();
    return BadInput("a pin cannot hold: it has ", pinned, " placements, and no searched mesh of ",
                    job_.cluster.devices(), " devices has that many axes; give one with --mesh");
  }

  // A mesh can do whatever its coarsenings can, so those with a good one come first.
  std::vector<Candidate*> ByPromise(int rank) {
    std::map<std::vector<int64_t>, double> bounds;
    for (const Candidate& c : candidates_) bounds[c.mesh.searched.sizes] = c.bound;
    std::multimap<std::pair<double, double>, Candidate*> sorted;
    for (Candidate& c : candidates_) {
      if (c.mesh.searched.rank() != rank) continue;
      std::vector<double> coarser;
      for (int axis = 1; axis < rank; ++axis) {
        std::vector<int64_t> sizes = c.mesh.searched.sizes;
        sizes[axis - 1] *= sizes[axis];
        sizes.erase(sizes.begin() + axis);
        coarser.push_back(bounds[sizes]);
      }
      // Among equals, the mesh whose inner axis is nearest to a node comes first.
      const double misfit = std::abs(std::log2(static_cast<double>(c.mesh.searched.sizes.back()) /
                                               static_cast<double>(job_.cluster.levels[0].size)));
      sorted.emplace(std::pair(coarser.empty() ? 0 : std::ranges::min(coarser), misfit), &c);
    }
    std::vector<Candidate*> order;
    for (const auto& [promise, candidate] : sorted) order.push_back(candidate);
    return order;
  }

  // Branches on the meshes whose bounds are still too low, the lowest first.
  absl::Status CloseGaps() {
    std::vector<Candidate*> open;
    for (Candidate& candidate : candidates_) {
      if (candidate.searched && candidate.work < kBranchingBudget / kFewestBranches) {
        open.push_back(&candidate);
      }
    }
    std::ranges::stable_sort(open, {}, &Candidate::bound);
    const double last_work = work_ + kBranchingBudget;
    for (Candidate* candidate : open) {
      const double enough = BestSeconds() * (1 - std::max(options_.gap, solver::kOptimalGap));
      if (candidate->bound >= enough || work_ >= last_work || Spent()) break;
      SW_RETURN_IF_ERROR(SearchWave({&candidate, 1}, (last_work - work_) / 2));
    }
    return absl::OkStatus();
  }

  absl::Status SearchWave(absl::Span<Candidate* const> wave, double branching_budget) {
    std::vector<Attempt> attempts(wave.size());
    pool_.ParallelFor(static_cast<int>(wave.size()), [&](int i) {
      attempts[i].status = SearchMesh(wave[i]->mesh, branching_budget, attempts[i]);
    });
    for (size_t i = 0; i < wave.size(); ++i) {
      Attempt& attempt = attempts[i];
      Candidate& candidate = *wave[i];
      const std::string name = candidate.mesh.searched.ToString();
      if (absl::IsResourceExhausted(attempt.status)) {
        too_large_.push_back(name);
        first_refusal_.Update(BadInput("mesh ", name, " is too large to search for this model"));
      } else if (absl::IsInvalidArgument(attempt.status)) {
        first_refusal_.Update(attempt.status);
      } else {
        SW_RETURN_IF_ERROR(attempt.status);
      }
      visited_ += branching_budget == 0 ? 1 : 0;
      if (!attempt.status.ok()) continue;
      VLOG(1) << "mesh " << name << ": best " << attempt.objective << " s, bound " << attempt.bound
              << " s, " << attempt.prices.size() << " prices, work " << attempt.work;
      work_ += attempt.work;
      wide_ |= !attempt.exact;
      few_runs_ |= attempt.few_runs;
      candidate.searched = true;
      candidate.work = attempt.work;
      candidate.objective = std::min(candidate.objective, attempt.objective);
      candidate.bound = std::max(candidate.bound, attempt.bound);
      const bool better = attempt.plan && Offer(*std::move(attempt.plan));

      if (better || prices_.empty()) prices_ = attempt.prices;
    }
    if (best_) ReportProgress();
    return absl::OkStatus();
  }

  void ReportProgress() const {
    options_.on_progress({visited_, static_cast<int>(candidates_.size()), BestSeconds()});
  }

  absl::StatusOr<CostGraph> Build(const MeshChoice& mesh) {
    const bool skip_minor = SkipsMinorParts(mesh.searched);
    absl::StatusOr<CostGraph> graph =
        BuildCostGraph(job_, {job_.model, mesh, pins_, skip_minor}, pool_);
    if (absl::IsResourceExhausted(graph.status()) && mesh.searched.rank() > kLeanAxes) {
      return BuildCostGraph(job_, {job_.model, mesh, pins_, skip_minor, kLeanAxes}, pool_);
    }
    // A pin may ask for a minor part.
    if (!skip_minor || !absl::IsInvalidArgument(graph.status())) return graph;
    return BuildCostGraph(job_, {job_.model, mesh, pins_, false}, pool_);
  }

  // Reads the planner's state, and changes none of it.
  absl::Status SearchMesh(const MeshChoice& mesh, double branching_budget, Attempt& attempt) {
    SW_ASSIGN_OR_RETURN(CostGraph graph, Build(mesh));
    attempt.work = graph.work;
    attempt.few_runs = graph.few_runs;
    const solver::SolveOptions options{.gap = options_.gap,
                                       .cutoff = BestSeconds(),
                                       .branching_budget = branching_budget,
                                       .work_budget = kMeshWorkBudget,
                                       .prices = prices_,
                                       .schedule = {.seed = options_.seed},
                                       .should_stop = [&] { return ShouldStop(); }};
    for (int round = 0; round <= kMaxTightenings; ++round) {
      const solver::SolveResult result = solver::Solve(graph.problem, options, pool_);
      attempt.work += result.work;
      if (round == 0) {
        attempt.bound = result.lower_bound;
        attempt.prices = result.prices;
        attempt.exact = result.exact;
      }
      attempt.objective = result.best ? result.best->cost : kInfinity;
      const std::optional<solver::Solution>& found = result.best ? result.best : result.smallest;
      if (!found || (BestSeconds() < kInfinity && attempt.objective >= BestSeconds())) break;
      Sharding sharding = mesh.Lift(graph.Decode(job_.model, found->assignment));
      absl::StatusOr<Evaluation> evaluation = Evaluate(job_, sharding);
      if (!evaluation.ok()) {
        return absl::InternalError(
            absl::StrCat("the evaluator rejects a plan: ", evaluation.status().message()));
      }
      const double unseen = evaluation->peak.total() - found->peak();
      attempt.plan = {std::move(sharding), *std::move(evaluation)};
      if (!result.best || attempt.plan->evaluation.fits) break;
      attempt.objective = kInfinity;
      graph.problem.limit = std::min(graph.problem.limit - unseen, found->peak() - 1);
    }
    return absl::OkStatus();
  }

  bool Offer(PricedSharding plan) {
    if (best_ && !plan.Beats(*best_)) return false;
    best_ = std::move(plan);
    return true;
  }

  Warnings ListCaveats(bool closed) const {
    Warnings warnings;
    const int left = static_cast<int>(candidates_.size()) - visited_;
    if (OutOfTime() && (left > 0 || !closed)) {
      warnings.push_back(absl::StrCat(
          options_.cancelled() ? "the search was interrupted" : "the time limit stopped the search",
          "; this is the best plan so far"));
    }
    if (left > 0) {
      warnings.push_back(absl::StrCat(left, " of ", candidates_.size(),
                                      " meshes were not reached, ",
                                      "so the bound is loose; --mesh searches any one"));
    }
    if (!too_large_.empty()) {
      warnings.push_back(absl::StrCat("the meshes ", QuoteList(too_large_, 4),
                                      " are too large to search ",
                                      "for this model, so the bound is loose"));
    }
    if (wide_ && !closed) {
      warnings.emplace_back(
          "the graph is too wide for exact search on some meshes, and the work budget ended before "
          "the gap closed");
    }
    if (few_runs_) {
      warnings.push_back(absl::StrCat("the search and its bound cover the plans in which each ",
                                      "operator treats the mesh's axes as at most ", kLeanAxes,
                                      " runs of adjacent ones"));
    }
    if (options_.mesh && !CoarseningsOfRank(*options_.mesh, MostAxes() + 1).empty()) {
      warnings.push_back(
          absl::StrCat("the search and its bound cover the plans in which the mesh's ",
                       "axes act as at most ", MostAxes(), " runs of adjacent ones"));
    }
    return warnings;
  }

  PlannerResult Finish() {
    PlannerResult result{.objective_seconds = BestSeconds()};
    const double floor = ComputeFloor(job_);
    const bool complete = visited_ == candidates_.size() && too_large_.empty();
    double bound = complete ? kInfinity : floor;
    for (const Candidate& c : candidates_) {
      if (!c.searched) continue;
      result.meshes.push_back({c.mesh.searched, c.objective, std::max(c.bound, floor)});
      bound = std::min(bound, result.meshes.back().lower_bound_seconds);
    }
    const bool proved = bound >= result.objective_seconds * (1 - solver::kOptimalGap);
    if (best_->evaluation.fits) {
      result.status = proved ? PlanStatus::kOptimal : PlanStatus::kFeasible;
    } else {
      result.status = bound == kInfinity ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
    }
    result.lower_bound_seconds = proved ? result.objective_seconds : bound;
    result.warnings = ListCaveats(proved || bound >= result.objective_seconds * (1 - options_.gap));
    result.plan = *std::move(best_);
    result.baselines = std::move(baselines_);
    return result;
  }

  const Job& job_;
  const PlannerOptions& options_;
  Pins pins_;
  ThreadPool pool_;
  std::vector<Candidate> candidates_;
  std::vector<Baseline> baselines_;
  std::optional<PricedSharding> best_;

  solver::Prices prices_;
  double work_ = 0;
  int visited_ = 0;
  bool wide_ = false;
  bool few_runs_ = false;
  std::vector<std::string> too_large_;
  absl::Status first_refusal_;
};

}  // namespace

absl::StatusOr<PlannerResult> FindPlan(const Job& job, const PlannerOptions& options) {
  if (options.mesh) SW_RETURN_IF_ERROR(CheckMesh(options.mesh->sizes, job.cluster.devices()));
  SW_ASSIGN_OR_RETURN(Pins pins, Pins::Resolve(job.model, options.pins));
  return Planner(job, options, std::move(pins)).Run();
}

}  // namespace shardwright
