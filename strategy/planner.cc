#include "strategy/planner.h"

#include <glog/logging.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/status.h"
#include "costmodel/collectives/resharding_cache.h"
#include "costmodel/step/transfers.h"
#include "strategy/baselines/conventional.h"
#include "strategy/bound/load_bound.h"
#include "strategy/conventional_start.h"
#include "strategy/pipeline/transfer_tuning.h"
#include "strategy/search_result.h"
#include "strategy/space/layout_check.h"

namespace shardwright {
namespace {

// In the solver's units, of which a core does about 10^10 a second.
constexpr double kWorkBudget = 6e10;
// A job whose promising meshes take less than the first is small. It may spend the second on
// others.
constexpr double kSmallJobWork = 1.2e9, kSmallJobBudget = 4e9;
constexpr double kSmallestBudget = 3e10;  // For finding the plan that needs least memory.
constexpr double kMeshWorkBudget = 4e10, kLeastMeshWorkBudget = 1.5e10;
constexpr double kBranchingBudget = 1e10;  // For all meshes together.
constexpr double kFewestBranches = 10;  // A mesh too costly for so many is not worth branching on.

// A surrogate this far above the best step may still stand for a better one.
constexpr double kSurrogateSlack = 1.04;
// The search climbs on from plans that come this near to the best.
constexpr double kNearTheBest = 1.02;
constexpr double kHopedGain = 1.08;  // Of the solver's plan over its seed.
constexpr int kMostRefinements = 4;

class Planner {
 public:
  Planner(const Workload& workload, PlannerOptions options, Pins pins)
      : workload_(workload),
        options_(std::move(options)),
        pins_(std::move(pins)),
        pool_(options_.threads),
        search_(workload, pins_, options_.fixed, pool_, [this] { return ShouldStop(); }) {}

  absl::StatusOr<PlannerResult> Run() && {
    const ParallelConfig simplest = SimplestConfig(workload_, options_.fixed);
    SW_RETURN_IF_ERROR(CheckPinRank(simplest));
    found_.bound = StepBound::Of(workload_, options_.fixed);
    const bool quick = options_.quick;
    options_.quick |= options_.point_budget.has_value();
    SW_RETURN_IF_ERROR(StartFromConventions(workload_, pins_, options_, pool_, found_,
                                            [this] { ReportProgress(); }));
    options_.quick = quick;
    if (found_.best) ReportProgress();
    exhaustive_ = options_.mesh || pins_.rank() != 0 ||
                  (search_.IsExact(simplest) && HasOneConfig(workload_, options_.fixed));
    if (!options_.fixed.ConventionalOnly() && !(options_.quick && ToBeat() < kInfinity)) {
      SW_RETURN_IF_ERROR(SearchOperators(simplest));
      if (found_.best && !ShouldStop()) ReportProgress(/*ended=*/true);
    }
    if (!found_.best && options_.cancelled()) {
      return absl::CancelledError("the search was cancelled");
    }
    if (!found_.best && options_.fixed.ConventionalOnly()) {
      return BadInput("--fix ", Quote(options_.fixed.ToString()),
                      ": sp and etp keep the search to conventional layouts, and none ",
                      "has these choices", options_.mesh ? " on that mesh" : "",
                      options_.pins.empty() ? "" : " and obeys the pins");
    }
    if (!found_.best) {
      return first_refusal_.ok() ? Unsatisfiable("the pins and fixed choices", " together")
                                 : first_refusal_;
    }
    if (options_.framework == TargetFramework::kAny) {
      SW_ASSIGN_OR_RETURN(found_.best,
                          TuneTransfers(workload_, options_.fixed, *std::move(found_.best),
                                        [this] { return options_.OutOfTime(); }));
    }
    if (!options_.quick && !options_.point_budget) {
      // It may rise past the plan, so that MakeResult can tell if that refutes it.
      found_.bound = RaiseBound(std::move(found_.bound), workload_, options_.fixed,
                                ToBeat() * kNearTheBest, [this] { return ShouldStop(); });
    }
    PlannerResult result = MakeResult(found_, workload_, options_, search_.IsExact(simplest));
    result.caveats.stopped = options_.ReasonToStop();
    const auto [config_search, chosen] = BestCandidate();
    if (options_.keep_cost_graph && chosen != nullptr) {
      SW_ASSIGN_OR_RETURN(result.cost_graph,
                          MeshSearch(workload_, pins_, options_.fixed, pool_)
                              .Build(config_search->config, chosen->mesh, chosen->batch_axes));
    }
    return result;
  }

 private:
  // Without any plan to return, the search goes on whatever the time.
  bool ShouldStop() const { return found_.best ? options_.OutOfTime() : options_.cancelled(); }
  bool Spent() const {
    return ShouldStop() || Proved() || (found_.best && work_ >= budget_) ||
           (BestSeconds() < kInfinity && work_ >= options_.point_budget.value_or(kInfinity));
  }
  // A small job goes on within the gap, since that costs little. So does one that wants a cost
  // graph.
  bool Proved() const {
    return work_ >= kSmallJobBudget && !options_.keep_cost_graph &&
           found_.bound.seconds >= ToBeat() * (1 - options_.gap);
  }
  double BestSeconds() const { return found_.BestSeconds(); }
  double ToBeat() const { return std::min(BestSeconds(), options_.known_seconds); }
  int64_t Node() const { return workload_.job().cluster.Tiers().front().size; }

  std::pair<const ConfigSearch*, const Candidate*> BestCandidate() const {
    std::pair<const ConfigSearch*, const Candidate*> best = {};
    for (const ConfigSearch& config_search : found_.config_searches) {
      for (const Candidate& c : config_search.candidates) {
        if (!c.searched || !config_search.config.bounds()) continue;
        if (best.second == nullptr ||
            std::pair(!found_.Leads(config_search), c.objective) <
                std::pair(!found_.Leads(*best.first), best.second->objective)) {
          best = {&config_search, &c};
        }
      }
    }
    return best;
  }

  std::vector<Candidate> ListCandidates(const ParallelConfig& config) const {
    const int64_t devices = workload_.job().cluster.devices() / config.staging.pipeline.ranks;
    std::vector<Candidate> candidates;
    for (int rank = 1; rank <= MostSearchedAxes(options_.mesh); ++rank) {
      if (!options_.mesh && pins_.rank() != 0 && pins_.rank() != rank) continue;
      for (MeshChoice& mesh :
           options_.mesh ? CoarseningsOfRank(*options_.mesh, rank) : MeshesOfRank(devices, rank)) {
        if (InputsArriveAlike(*config.model, mesh)) candidates.push_back({std::move(mesh)});
      }
    }
    return candidates;
  }

  absl::Status CheckPinRank(const ParallelConfig& config) const {
    const int pinned = pins_.rank();
    if (options_.mesh && pinned != 0 && pinned != options_.mesh->rank()) {
      return Unsatisfiable("a pin", absl::StrCat(": it has ", pinned, " placements, but mesh ",
                                                 options_.mesh->ToString(), " has ",
                                                 options_.mesh->rank(), " axes"));
    }
    if (!ListCandidates(config).empty()) return absl::OkStatus();
    return Unsatisfiable(
        "a pin", absl::StrCat(": it has ", pinned, " placements, and no searched mesh of ",
                              workload_.job().cluster.devices() / config.staging.pipeline.ranks,
                              " devices has that many axes; give one with --mesh"));
  }

  // Null if it cannot run, or cannot beat the best plan. `seconds` is the step that suggests it.
  ConfigSearch* Open(const ParallelConfig& config, double seconds) {
    std::deque<ConfigSearch>& all = found_.config_searches;
    if (const auto known = std::ranges::find(all, config, &ConfigSearch::config);
        known != all.end()) {
      return &*known;
    }
    if (workload_.TooLarge(options_.fixed) || ShouldStop() ||
        !config.staging.pipeline.CanRun(config.model->micro_batches) ||
        (!all.empty() && !found_.MayReach(config, ToBeat()))) {
      return nullptr;
    }
    all.push_back({.config = config, .candidates = ListCandidates(config), .seconds = seconds});
    return &all.back();
  }

  void Want(const ParallelConfig& config, double seconds, const std::vector<MeshSizes>& meshes,
            double promise) {
    if (ConfigSearch* own = Open(config, seconds)) own->Want(meshes, promise);
  }

  absl::Status SearchOperators(const ParallelConfig& simplest) {
    for (const Seed* seed : PromisingSeeds(found_.seeds)) {
      const double seconds = seed->partition.seconds;
      Want(seed->ConfigIn(workload_), seconds, SearchedForms(StageMesh(seed->spec)),
           seconds / kHopedGain);
    }
    const int64_t devices = workload_.job().cluster.devices() / simplest.staging.pipeline.ranks;
    const int64_t node = std::gcd(devices, Node());
    Want(simplest, BestSeconds() * kHopedGain, SearchedForms(Mesh::Of({devices / node, node})),
         found_.bound.seconds);
    SW_RETURN_IF_ERROR(SearchPromising());
    small_ = work_ < kSmallJobWork;
    SW_RETURN_IF_ERROR(SearchRest());
    if (BestSeconds() == kInfinity && !ShouldStop() && !options_.quick) {
      SW_RETURN_IF_ERROR(FindSmallest());
    }
    return CloseGaps();
  }

  absl::Status SearchPromising() {
    while (!Spent()) {
      const Wave wave = found_.NextWave(ToBeat() * kNearTheBest);
      if (!wave.empty()) {
        SW_RETURN_IF_ERROR(SearchWave(wave, !exhaustive_ && workload_.parts().ok(), 0));
        continue;
      }
      if (refinements_ == kMostRefinements ||
          !(BestSeconds() < refined_seconds_ * (1 - options_.gap / 4)) ||
          BestSeconds() > ToBeat() * kHopedGain) {
        break;
      }
      ++refinements_;
      SW_RETURN_IF_ERROR(VaryPipeline());
      Refine();
    }
    return absl::OkStatus();
  }

  // A small job has time for every seed and mesh. So has one with no plan, or with few meshes.
  absl::Status SearchRest() {
    const auto small = [&] {
      return small_ && work_ < kSmallJobBudget && BestSeconds() < kInfinity;
    };
    if (small()) OpenOthers();
    while (!Spent() && (small() || exhaustive_ || BestSeconds() == kInfinity)) {
      const Wave wave = found_.NextWave(std::nullopt);
      if (wave.empty()) break;
      const double before = BestSeconds();
      SW_RETURN_IF_ERROR(SearchWave(wave, false, 0));
      SW_RETURN_IF_ERROR(SearchPromising());
      if (BestSeconds() < before * (1 - options_.gap / 4) && small()) OpenOthers();
    }
    return absl::OkStatus();
  }

  void OpenOthers() {
    const EvaluatedSharding& plan = *found_.best;
    for (const ParallelConfig& config :
         OtherSurrogates(workload_.job(), options_.fixed, plan, true)) {
      Want(config, BestSeconds(), SearchedForms(plan.sharding.mesh), BestSeconds());
    }
    for (const Seed& seed : found_.seeds) Open(seed.ConfigIn(workload_), seed.partition.seconds);
  }

  // The best plan's own sharding in other pipelines. The sweep has tried a conventional one's.
  absl::Status VaryPipeline() {
    const EvaluatedSharding plan = *found_.best;
    if (!found_.seeds.empty() && BestSeconds() >= found_.seeds[0].partition.seconds) {
      return absl::OkStatus();
    }
    const std::vector<Pipeline> pipelines = NearbyPipelines(options_.fixed, plan);
    std::vector<absl::StatusOr<EvaluatedSharding>> plans(pipelines.size(), plan);
    std::vector<double> work(pipelines.size());
    pool_.ParallelFor(static_cast<int>(pipelines.size()), [&](int i) {
      if (ShouldStop()) return;
      Sharding sharding = plan.sharding;
      sharding.staging = EvenStaging(*plan.model, pipelines[i]);
      sharding.staging.recompute = plan.sharding.staging.recompute;
      plans[i] = search_.Partitioned({plan.model}, std::move(sharding), work[i]);
    });
    for (size_t i = 0; i < plans.size(); ++i) {
      SW_RETURN_IF_ERROR(plans[i].status());
      found_.Offer(*plans[i]);
      work_ += work[i];
    }
    return absl::OkStatus();
  }

  // Asks for the meshes and configurations around the best plan.
  void Refine() {
    const EvaluatedSharding& plan = *found_.best;
    const double seconds = refined_seconds_ = BestSeconds();
    const std::vector<MeshSizes> own = SearchedForms(plan.sharding.mesh);
    const ParallelConfig config{plan.model, plan.sharding.staging};
    Want(config, seconds, own, seconds);
    Want(config, seconds, found_.NewNeighbours(config, own[0], Node()), seconds);
    for (const ParallelConfig& other :
         OtherSurrogates(workload_.job(), options_.fixed, plan, false)) {
      Want(other, seconds, own, seconds);
    }
    for (const ParallelConfig& other : NearbyConfigs(workload_, options_.fixed, plan)) {
      std::vector<MeshSizes> meshes = own;
      meshes.push_back(WithSamples(own[0], plan.model->Batch(), other.model->Batch()));
      Want(other, seconds, meshes, seconds);
    }
  }

  // What this offers does not depend on the limit, so a limit of the least found is then met.
  absl::Status FindSmallest() {
    std::vector<ParallelConfig> configs = LeanestConfigs(workload_, options_.fixed);
    const double last_work = work_ + kSmallestBudget;
    for (const ParallelConfig& config : configs) {
      std::vector<Candidate> candidates = ListCandidates(config);
      for (const Candidate& c : candidates) {
        const bool costly = c.mesh.searched.rank() >= kLeanAxes && !options_.mesh;
        if (ShouldStop() || (found_.best && (costly || work_ >= last_work))) break;
        absl::StatusOr<MeshAttempt> attempt = search_.Smallest(config, c.mesh, SolveOptions());
        SW_RETURN_IF_ERROR(Note(attempt.status(), c.mesh));
        if (!attempt.ok()) continue;
        work_ += attempt->work;
        if (attempt->plan) found_.Offer(*attempt->plan);
      }
    }
    budget_ = std::max(work_ + kSmallestBudget, budget_);
    for (const ParallelConfig& config : configs) Open(config, BestSeconds());
    SW_RETURN_IF_ERROR(SearchPromising());
    return SearchRest();
  }

  // Branches on the meshes whose bounds are still too low, the lowest first.
  absl::Status CloseGaps() {
    std::multimap<double, std::pair<ConfigSearch*, Candidate*>> open;
    for (ConfigSearch& config_search : found_.config_searches) {
      for (Candidate& c : config_search.candidates) {
        if (c.searched && config_search.config.bounds() &&
            c.work < kBranchingBudget / kFewestBranches &&
            config_search.config.staging.pipeline.ranks == 1) {
          open.emplace(c.bound, std::pair(&config_search, &c));
        }
      }
    }
    if (!exhaustive_ && (!small_ || work_ >= kSmallJobBudget)) return absl::OkStatus();
    const double last_work = budget_ = work_ + (exhaustive_ ? kBranchingBudget : kSmallJobBudget);
    for (auto& [bound, own] : open) {
      const double enough = found_.Objective() * (1 - std::max(options_.gap, solver::kOptimalGap));
      if (bound >= enough || Spent()) break;
      SW_RETURN_IF_ERROR(SearchWave({own}, false, (last_work - work_) / 2));
    }
    return absl::OkStatus();
  }

  solver::SolveOptions SolveOptions() const {
    return {.gap = options_.gap,
            .branching_budget = 0,
            .work_budget = kMeshWorkBudget,
            .schedule = {.seed = options_.seed},
            .should_stop = [this] { return ShouldStop(); }};
  }

  // Keeps a reason for which a mesh was not searched; any other failure is returned.
  absl::Status Note(const absl::Status& status, const MeshChoice& mesh) {
    const std::string name = mesh.searched.ToString();
    if (absl::IsResourceExhausted(status)) {
      if (std::ranges::count(found_.too_large, name) == 0) found_.too_large.push_back(name);
      first_refusal_.Update(BadInput("mesh ", name, " is too large to search for this model"));
      return absl::OkStatus();
    }
    if (absl::IsCancelled(status)) return absl::OkStatus();
    if (!absl::IsInvalidArgument(status)) return status;
    first_refusal_.Update(status);
    return absl::OkStatus();
  }

  solver::SolveOptions OptionsFor(const ConfigSearch& config_search, size_t wave_size,
                                  double branching_budget) const {
    const ParallelConfig& config = config_search.config;
    solver::SolveOptions options = SolveOptions();
    options.branching_budget = branching_budget;
    options.multipliers = config_search.multipliers;
    // A wave overruns the budget by little. A pipeline's meshes get only a share in any case.
    if (BestSeconds() < kInfinity && branching_budget == 0 && config.staging.pipeline.ranks == 1) {
      const double each = (budget_ - work_) / static_cast<double>(wave_size);
      options.work_budget = std::clamp(each, kLeastMeshWorkBudget, kMeshWorkBudget);
    }
    const Job& job = workload_.job();
    const bool plain =
        TransfersInForce(job).bucket_bytes == 0 && job.cluster.runtime.backward_overlap == 0;
    const double slack = plain && search_.IsExact(config) ? 1 : kSurrogateSlack;
    options.cutoff = config_search.objective;
    if (config.bias.hiding > 0) {
      options.cutoff = std::min(options.cutoff, ToBeat() * slack * (1 + config.bias.host_weight));
    }
    return options;
  }

  // If `lean`, the outer axes of a large mesh only split the batch.
  absl::Status SearchWave(const Wave& wave, bool lean, double branching_budget) {
    std::vector<absl::StatusOr<MeshAttempt>> attempts(wave.size());
    pool_.ParallelFor(static_cast<int>(wave.size()), [&](int i) {
      const auto [config_search, c] = wave[i];
      const Mesh& mesh = c->mesh.searched;
      c->batch_axes =
          lean && mesh.rank() >= kLeanAxes ? BatchAxes(*config_search->config.model, mesh) : 0;
      attempts[i] = search_.Fastest(config_search->config, c->mesh, c->batch_axes,
                                    OptionsFor(*config_search, wave.size(), branching_budget));
    });
    for (size_t i = 0; i < wave.size(); ++i) {
      const auto [config_search, c] = wave[i];
      if (absl::IsCancelled(attempts[i].status())) continue;
      c->visited = true;
      SW_RETURN_IF_ERROR(Note(attempts[i].status(), c->mesh));
      if (attempts[i].ok()) Record(*config_search, *c, *attempts[i], branching_budget > 0);
    }
    if (found_.best) ReportProgress();
    return absl::OkStatus();
  }

  void Record(ConfigSearch& config_search, Candidate& candidate, const MeshAttempt& attempt,
              bool branched) {
    const double seconds = attempt.plan ? attempt.plan->evaluation.step_seconds() : kInfinity;
    const Staging& staging = config_search.config.staging;
    VLOG(1) << (config_search.config.bounds() ? "" : "biased, ") << "pp " << staging.pipeline.ranks
            << ", vpp " << staging.pipeline.chunks << ", "
            << config_search.config.model->micro_batches << " micro-batches, "
            << staging.RecomputedBlocks() << " recomputed, mesh "
            << candidate.mesh.searched.ToString() << ": best " << attempt.objective << " s, bound "
            << attempt.bound << " s, step " << seconds << " s, work " << attempt.work;
    work_ += attempt.work;
    found_.wide |= !attempt.exact;
    found_.few_runs |= attempt.few_runs;
    candidate.searched = true;
    candidate.work = attempt.work;
    candidate.objective = std::min(candidate.objective, attempt.objective);
    // An earlier search may have had fewer strategies.
    candidate.bound = std::max(candidate.whole ? candidate.bound : 0, attempt.bound);
    candidate.whole = candidate.batch_axes == 0;
    candidate.limited |= !attempt.multipliers.empty() || branched;
    if (config_search.config.bounds() && seconds <= ToBeat() * kNearTheBest &&
        attempt.objective < config_search.objective * (1 - options_.gap / 4)) {
      config_search.Want(
          found_.NewNeighbours(config_search.config, candidate.mesh.searched.sizes, Node()),
          seconds);
    }
    if (attempt.objective < config_search.objective || config_search.multipliers.empty()) {
      config_search.multipliers = attempt.multipliers;
    }
    config_search.objective = std::min(config_search.objective, attempt.objective);
    config_search.seconds = std::min(config_search.seconds, seconds);
    if (attempt.plan) found_.Offer(*attempt.plan);
  }

  // Once the search has `ended`, no mesh is still to come.
  void ReportProgress(bool ended = false) const {
    Progress progress{0, 0, BestSeconds(),
                      [this] { return MakeResult(found_, workload_, options_, /*exact=*/false); }};
    for (const ConfigSearch& config_search : found_.config_searches) {
      progress.meshes_done +=
          static_cast<int>(std::ranges::count_if(config_search.candidates, &Candidate::visited));
      progress.mesh_count +=
          static_cast<int>(std::ranges::count_if(config_search.candidates, [](const Candidate& c) {
            return c.visited || c.promise < kInfinity;
          }));
    }
    if (ended) progress.mesh_count = progress.meshes_done;
    options_.on_progress(progress);
  }

  const Workload& workload_;
  PlannerOptions options_;
  Pins pins_;
  ThreadPool pool_;
  MeshSearch search_;
  SearchState found_;
  double work_ = 0, budget_ = kWorkBudget;
  bool exhaustive_ = false;  // Every mesh is to be searched in full.
  bool small_ = false;
  int refinements_ = 0;
  double refined_seconds_ = kInfinity;  // Of the last plan around which the search has looked.
  absl::Status first_refusal_;
};

// A mesh, or a pin with placements, speaks of all the devices unless `pp` is fixed.
absl::Status SettlePipeline(const Pins& pins, int64_t devices, PlannerOptions& options) {
  if (!options.mesh && pins.rank() == 0) return absl::OkStatus();
  const int64_t pp = options.fixed.pp.value_or(1);
  options.fixed.pp = pp;
  if (!options.mesh || devices % pp != 0) return absl::OkStatus();
  std::vector<int64_t> sizes = options.mesh->sizes;
  if (pp > 1 && sizes[0] == pp && options.mesh->devices() == devices) {
    sizes.erase(sizes.begin());
    options.mesh = Mesh::Of(sizes.empty() ? std::vector<int64_t>{1} : sizes);
  }
  sizes = options.mesh->sizes;
  if (pp > 1) sizes.insert(sizes.begin(), pp);
  return CheckMesh(sizes, devices);
}

}  // namespace

absl::StatusOr<PlannerResult> FindPlan(const Job& job, const PlannerOptions& options) {
  SW_ASSIGN_OR_RETURN(Pins pins, Pins::Resolve(job.model, options.pins, options.framework));
  PlannerOptions settled = options;
  SW_ASSIGN_OR_RETURN(settled.fixed, ChoicesWithin(options.framework, options.fixed));
  SW_RETURN_IF_ERROR(SettlePipeline(pins, job.cluster.devices(), settled));
  const Workload workload(job, options.fixed.attention == 1);
  settled.fixed = WithoutMootKeys(settled.fixed, workload);
  SW_RETURN_IF_ERROR(
      At("--fix " + Quote(options.fixed.ToString()), CheckFixed(settled.fixed, workload)));
  return Planner(workload, std::move(settled), std::move(pins)).Run();
}

}  // namespace shardwright
