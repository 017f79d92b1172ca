#include "strategy/planner.h"

#include <glog/logging.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/status.h"
#include "costmodel/collectives/resharding_cache.h"
#include "strategy/baselines/conventional.h"
#include "strategy/bound/load_bound.h"
#include "strategy/conventional_start.h"
#include "strategy/pipeline/transfer_tuning.h"
#include "strategy/refinement.h"
#include "strategy/search_result.h"
#include "strategy/space/layout_check.h"
#include "strategy/waves.h"

namespace shardwright {
namespace {

// In the solver's units, of which a core does about 10^10 a second.
constexpr double kWorkBudget = 6e10;
// A job whose promising meshes take less than the first is small. It may spend the second on
// others.
constexpr double kSmallJobWork = 1.2e9, kSmallJobBudget = 4e9;
constexpr double kSmallestBudget = 3e10;   // For finding the plan that needs least memory.
constexpr double kBranchingBudget = 1e10;  // For all meshes together.
constexpr double kFewestBranches = 10;  // A mesh too costly for so many is not worth branching on.

constexpr double kHopedGain = 1.08;             // Of the solver's plan over its seed.
constexpr double kFullRecomputation = 4.0 / 3;  // Times a step with none.
constexpr double kTuningGain = 1.15;  // That a small job's buckets and prefetch may bring.
constexpr int kMostRefinements = 4;

class Planner {
 public:
  Planner(const Workload& workload, PlannerOptions options, Pins pins)
      : workload_(workload),
        options_(std::move(options)),
        pins_(std::move(pins)),
        pool_(options_.threads),
        search_(workload, pins_, options_.fixed, pool_, [this] { return ShouldStop(); }),
        waves_(workload, options_, search_, pool_, found_) {
    found_.budget = kWorkBudget;
  }

  absl::StatusOr<PlannerResult> Run() && {
    const ParallelConfig simplest = SimplestConfig(workload_, options_.fixed);
    SW_RETURN_IF_ERROR(CheckPinRank(simplest));
    found_.bound = StepBound::Of(workload_, options_.fixed);
    exhaustive_ = options_.mesh || pins_.rank() != 0 ||
                  (search_.IsExact(simplest) && HasOneConfig(workload_, options_.fixed));
    found_.refines = !exhaustive_ && !options_.fixed.ConventionalOnly() &&
                     options_.framework == TargetFramework::kAny && !options_.quick &&
                     !options_.point_budget && IsWorthRefining(workload_.job().model);
    const bool quick = options_.quick;
    options_.quick |= options_.point_budget.has_value();
    SW_RETURN_IF_ERROR(StartFromConventions(workload_, pins_, options_, pool_, found_,
                                            [this] { ReportProgress(); }));
    options_.quick = quick;
    if (found_.best) ReportProgress();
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
      return waves_.first_refusal().ok() ? Unsatisfiable("the pins and fixed choices", " together")
                                         : waves_.first_refusal();
    }
    const double reported = BestSeconds();
    if (options_.framework == TargetFramework::kAny) SW_RETURN_IF_ERROR(Tune());
    if (!options_.quick && !options_.point_budget) {
      // It may rise past the plan, so that MakeResult can tell if that refutes it.
      found_.bound = RaiseBound(std::move(found_.bound), workload_, options_.fixed,
                                ToBeat() * kNearTheBest, [this] { return ShouldStop(); });
    }
    RefineOnSimulator(workload_, pins_, options_, pool_, found_);
    if (BestSeconds() < reported && !ShouldStop()) ReportProgress(/*ended=*/true);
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
  bool ShouldStop() const { return waves_.ShouldStop(); }
  bool Spent() const {
    return ShouldStop() || Proved() || (found_.best && found_.work >= found_.budget) ||
           (ToBeat() < kInfinity && found_.work >= options_.point_budget.value_or(kInfinity));
  }
  // A small job goes on within the gap, since that costs little. So does one that wants a cost
  // graph.
  bool Proved() const {
    return found_.work >= kSmallJobBudget && !options_.keep_cost_graph &&
           found_.bound.seconds >= ToBeat() * (1 - options_.gap);
  }
  double BestSeconds() const { return found_.BestSeconds(); }
  double ToBeat() const { return waves_.ToBeat(); }
  bool BeatsSeeds() const {
    return found_.seeds.empty() || BestSeconds() < found_.seeds[0].partition.seconds;
  }
  // A point of a series that has a plan from the one before looks further only if the solver gains.
  bool Follows() const { return !options_.start.empty() && !exhaustive_ && ToBeat() < kInfinity; }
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
    if (!Follows()) {
      Want(simplest, BestSeconds() * kHopedGain, SearchedForms(Mesh::Of({devices / node, node})),
           found_.bound.seconds);
    }
    SW_RETURN_IF_ERROR(SearchPromising());
    small_ = found_.work < kSmallJobWork && !Follows();
    SW_RETURN_IF_ERROR(SearchRest());
    if (BestSeconds() == kInfinity && !ShouldStop() && !options_.quick &&
        !(options_.point_budget && ToBeat() < kInfinity)) {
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
      if (Follows() && !BeatsSeeds()) break;
      ++refinements_;
      SW_RETURN_IF_ERROR(VaryPipeline());
      Refine();
    }
    return absl::OkStatus();
  }

  // A small job has time for every seed and mesh. So has one with no plan, or with few meshes.
  absl::Status SearchRest() {
    const auto small = [&] {
      return small_ && found_.work < kSmallJobBudget && BestSeconds() < kInfinity;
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
    // The solver may make a batch fit whole where no conventional layout does.
    if (plan.model->micro_batches == 1) return;
    if (ConfigSearch* lean = Open(LeanSimplestConfig(workload_, options_.fixed), BestSeconds())) {
      lean->slack = kFullRecomputation;
    }
  }

  // The best plan's own sharding in other pipelines. The sweep has tried a conventional one's.
  absl::Status VaryPipeline() {
    const EvaluatedSharding plan = *found_.best;
    if (!BeatsSeeds()) return absl::OkStatus();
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
      found_.work += work[i];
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

  // Other buckets may put a small job's baseline ahead of its best plan.
  absl::Status Tune() {
    std::vector<EvaluatedSharding> plans;
    if (found_.best) plans.push_back(*found_.best);
    for (const Baseline& baseline : found_.baselines) {
      const EvaluatedSharding& own = *baseline.evaluated;
      if (small_ && own.evaluation.step_seconds() <= BestSeconds() * kTuningGain &&
          pins_.HoldIn(*own.model, own.sharding) &&
          std::ranges::count(plans, own.layout, &EvaluatedSharding::layout) == 0) {
        plans.push_back(own);
      }
    }
    for (EvaluatedSharding& plan : plans) {
      SW_ASSIGN_OR_RETURN(const EvaluatedSharding tuned,
                          TuneTransfers(workload_, options_.fixed, std::move(plan),
                                        [this] { return options_.OutOfTime(); }));
      found_.Offer(tuned);
    }
    return absl::OkStatus();
  }

  // What this offers does not depend on the limit, so a limit of the least found is then met.
  absl::Status FindSmallest() {
    std::vector<ParallelConfig> configs = LeanestConfigs(workload_, options_.fixed);
    const double last_work = found_.work + kSmallestBudget;
    for (const ParallelConfig& config : configs) {
      std::vector<Candidate> candidates = ListCandidates(config);
      for (const Candidate& c : candidates) {
        const bool costly = c.mesh.searched.rank() >= kLeanAxes && !options_.mesh;
        if (ShouldStop() || (found_.best && (costly || found_.work >= last_work))) break;
        SW_RETURN_IF_ERROR(waves_.Smallest(config, c.mesh));
      }
    }
    found_.budget = std::max(found_.work + kSmallestBudget, found_.budget);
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
    const bool refined = found_.refines && !found_.wide;  // That gains more for the same work.
    if (!exhaustive_ && (!small_ || refined || found_.work >= kSmallJobBudget)) {
      return absl::OkStatus();
    }
    const double last_work = found_.budget =
        found_.work + (exhaustive_ ? kBranchingBudget : kSmallJobBudget);
    for (auto& [bound, own] : open) {
      const double enough = found_.Objective() * (1 - std::max(options_.gap, solver::kOptimalGap));
      if (bound >= enough || Spent()) break;
      SW_RETURN_IF_ERROR(SearchWave({own}, false, (last_work - found_.work) / 2));
    }
    return absl::OkStatus();
  }

  absl::Status SearchWave(const Wave& wave, bool lean, double branching_budget) {
    SW_RETURN_IF_ERROR(waves_.Fastest(wave, lean, branching_budget));
    if (found_.best) ReportProgress();
    return absl::OkStatus();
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
  WaveRunner waves_;
  bool exhaustive_ = false;  // Every mesh is to be searched in full.
  bool small_ = false;
  int refinements_ = 0;
  double refined_seconds_ = kInfinity;  // Of the last plan around which the search has looked.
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
