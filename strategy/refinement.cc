#include "strategy/refinement.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "costmodel/collectives/resharding_cache.h"
#include "strategy/pipeline/transfer_tuning.h"
#include "strategy/search/crossover.h"
#include "strategy/search/variations.h"

namespace shardwright {
namespace {

// In the solver's units. A job gets all of it if its gap is wide, its operators are few, and its
// forward pass is no toy's.
constexpr double kRefinementBudget = 2.5e10;
constexpr double kWideGap = 0.1, kFewOps = 400, kToyFlops = 1e11;
constexpr double kFewestEvaluations = 50;  // A budget for fewer is not worth starting on.
constexpr double kProposalBudget = 1e8, kProposalGap = 0.01;
// Of the budget: where each step ends, and the most for varying one site.
constexpr double kProbingShare = 0.15, kVaryingShare = 0.55, kSiteShare = 0.2;
// Times the best plan, the sites that each step takes.
constexpr double kWorthProbing = 1.3, kWorthVarying = 1.15, kWorthPolishing = 1.1;
// Times what a site promises: for each further mesh of a configuration; for one axis, which is
// quick to solve; and for a second axis that has been of no use so far.
constexpr double kLaterMesh = 1.03, kFlatMesh = 0.95, kIdleAxis = 1.15;
// A plan that frees memory may be this much slower before its savers are chosen again.
constexpr double kWorthPartitioning = 1.02;
constexpr double kLeastGain = 2e-4;
constexpr size_t kMostSeedsTaken = 6, kBatch = 4;

double BudgetFor(const Model& model) {
  return kRefinementBudget * std::min(model.ForwardMatmulFlops() / kToyFlops, 1.0) *
         std::pow(kFewOps / std::max<double>(model.op_count(), kFewOps), 2);
}

double SecondsOf(const EvaluatedSharding& plan) {
  return plan.evaluation.fits ? plan.evaluation.step_seconds() : kInfinity;
}

struct Site {
  double seconds() const { return SecondsOf(best); }
  int ranks() const { return best.sharding.staging.pipeline.ranks; }
  bool Has(int64_t pp, int64_t micro_batches) const {
    return ranks() == pp && best.model->micro_batches == micro_batches;
  }
  // What the solver takes as given there.
  ParallelConfig Config(const Bias& own) const { return {best.model, best.sharding.staging, own}; }

  EvaluatedSharding best;  // Until a plan fits, only a model and a staging.
  Mesh mesh;
  std::multimap<double, Sharding> donors;     // By their steps.
  absl::flat_hash_map<size_t, double> steps;  // Of all that was evaluated, by HashOfLayouts.
  Bias bias;                                  // Under which the solver has done best,
  double bias_seconds = kInfinity;            // and how well.
  solver::Multipliers multipliers;
  std::vector<Bias> solved;
  size_t restaged = 0;  // The hash of the last plan that tried other stagings.
  bool varied = false, polished = false;
};

class Refiner {
 public:
  Refiner(const Workload& workload, const Pins& pins, const PlannerOptions& options,
          ThreadPool& pool, SearchState& found, double budget)
      : workload_(workload),
        pins_(pins),
        options_(options),
        pool_(pool),
        found_(found),
        budget_(budget),
        search_(workload, pins, options.fixed, pool, stop_) {}

  void Run() && {
    for (EvaluatedSharding& plan : std::exchange(found_.met, {})) Add({std::move(plan)}, true);
    AddSeeds();
    last_work_ = kProbingShare * budget_;
    Probe();
    while (Site* site = Next(&Site::varied, kWorthVarying, kVaryingShare)) {
      last_work_ = std::min(last_work_, work_ + kSiteShare * budget_);
      Vary(*site);
    }
    while (Site* site = Next(&Site::polished, kWorthPolishing, 1)) Polish(*site);
    const Site& winner = *std::ranges::min_element(sites_, {}, [](const Site& site) {
      return site.seconds() * (1 + kLeastGain * site.mesh.rank());
    });
    VLOG(1) << "refined to " << winner.seconds() << " s, work " << work_;
    // A small gain is not worth leaving a plainer plan for.
    if (winner.seconds() < found_.BestSeconds() * (1 - options_.gap / 4)) found_.Offer(winner.best);
  }

 private:
  // The evaluator may reject a plan that is put together from others.
  struct Trial {
    double seconds() const { return plan.ok() ? SecondsOf(*plan) : kInfinity; }

    absl::StatusOr<EvaluatedSharding> plan = absl::CancelledError();
    double work = 0;
  };

  bool Spent() const { return work_ >= last_work_ || stop_(); }
  int64_t Node() const { return workload_.job().cluster.Tiers().front().size; }

  // That of the same configuration with one axis, if this has more.
  const Site* FlatOf(const Site& site) const {
    const auto flat = std::ranges::find_if(sites_, [&](const Site& other) {
      return other.Has(site.ranks(), site.best.model->micro_batches) && other.mesh.rank() == 1;
    });
    return flat == sites_.end() || &*flat == &site || flat->donors.empty() ? nullptr : &*flat;
  }

  double PromiseOf(const Site& site) const {
    const Site* flat = FlatOf(site);
    if (flat == nullptr) return site.seconds() * (site.mesh.rank() == 1 ? kFlatMesh : 1);
    if (site.mesh.sizes.back() == Node()) return std::min(site.seconds(), flat->seconds());
    return site.seconds() * (site.seconds() < flat->seconds() * (1 - kLeastGain) ? 1 : kIdleAxis);
  }

  // The most promising that has not had that step yet, while so much of the budget lasts.
  Site* Next(bool Site::* done, double worth, double share) {
    last_work_ = share * budget_;
    double least = best_seconds_ * worth;
    Site* next = nullptr;
    for (Site& site : sites_) {
      double promise = PromiseOf(site);
      if (done == &Site::polished && site.mesh.rank() == 1) {  // Crossing is no quicker there.
        promise = site.seconds() * (1 + kLeastGain);
      }
      if (!(site.*done) && promise < least) std::tie(least, next) = std::pair(promise, &site);
    }
    if (Spent() || next == nullptr) return nullptr;
    next->*done = true;
    TakeFlatPlans(*next);
    return next;
  }

  Site& SiteOf(const ParallelConfig& config, const MeshSizes& sizes) {
    for (Site& site : sites_) {
      if (site.Has(config.staging.pipeline.ranks, config.model->micro_batches) &&
          site.mesh.sizes == sizes) {
        return site;
      }
    }
    Site& site = sites_.emplace_back(EvaluatedSharding{config.model}, Mesh::Of(sizes));
    site.best.sharding.staging = config.staging;
    return site;
  }

  // Returns whether it is now the best of its site.
  bool Add(Trial trial, bool donor) {
    work_ += trial.work;
    if (!trial.plan.ok() || !pins_.HoldIn(*trial.plan->model, trial.plan->sharding)) return false;
    const Sharding& sharding = trial.plan->sharding;
    const double seconds = trial.seconds();
    Site& site = SiteOf({trial.plan->model, sharding.staging}, sharding.mesh.sizes);
    double& known = site.steps.try_emplace(HashOfLayouts(sharding), kInfinity).first->second;
    if (donor && seconds < kInfinity && known == kInfinity) site.donors.emplace(seconds, sharding);
    known = std::min(known, seconds);
    if (!(seconds < site.seconds() * (1 - kLeastGain))) return false;
    site.best = *std::move(trial.plan);
    best_seconds_ = std::min(best_seconds_, seconds);
    return true;
  }

  Trial Evaluated(const std::shared_ptr<const Model>& model, Sharding sharding) const {
    return {workload_.EvaluateSharding(model, std::move(sharding)),
            kWorkPerEvaluatedOp * model->op_count()};
  }

  void AddSeeds() {
    for (const Seed& seed : absl::MakeConstSpan(found_.seeds).subspan(0, kMostSeedsTaken)) {
      const std::shared_ptr<const Model> model = workload_.MicroModel(seed.spec.micro_batches);
      Sharding sharding = LayoutSharding(*model, seed.spec, std::nullopt);
      sharding.staging = seed.partition.staging;
      Add(Evaluated(model, std::move(sharding)), true);
    }
  }

  void TakeFlatPlans(Site& site) {
    const Site* flat = FlatOf(site);
    const std::optional<MeshChoice> finer =
        flat ? MeshChoice::Of(flat->mesh, site.mesh) : std::nullopt;
    if (!finer) return;
    Add(Evaluated(site.best.model, finer->Lift(flat->best.sharding)), true);
    for (const auto& [seconds, donor] : flat->donors) {
      Sharding lifted = finer->Lift(donor);
      if (site.steps.try_emplace(HashOfLayouts(lifted), seconds).second) {
        site.donors.emplace(seconds, std::move(lifted));
      }
    }
  }

  // Under each that it has not been solved under. Returns whether any gave a plan that fits.
  bool Solve(Site& site, std::vector<Bias> biases) {
    std::erase_if(biases,
                  [&](const Bias& own) { return std::ranges::count(site.solved, own) > 0; });
    const std::optional<MeshChoice> mesh = MeshChoice::Of(site.mesh, site.mesh);
    if (!mesh || site.mesh.rank() > kLeanAxes) return false;
    const int batch_axes =
        site.mesh.rank() < kLeanAxes ? 0 : BatchAxes(*site.best.model, site.mesh);
    const solver::SolveOptions options{.gap = kProposalGap,
                                       .branching_budget = 0,
                                       .work_budget = kProposalBudget,
                                       .multipliers = site.multipliers,
                                       .splice = false,  // Crossover does that, on the simulator.
                                       .schedule = {.seed = options_.seed},
                                       .should_stop = stop_};
    bool fits = false;
    for (size_t done = 0; done < biases.size() && !Spent(); done += kBatch) {
      const auto batch = absl::MakeConstSpan(biases).subspan(done, kBatch);
      const auto count = static_cast<int>(batch.size());
      std::vector<Proposal> proposals(count);
      pool_.ParallelFor(count, [&](int i) {
        proposals[i] = search_.Propose(site.Config(batch[i]), *mesh, batch_axes, options);
      });
      std::vector<size_t> hashes(count);
      for (int i = 0; i < count; ++i) {
        std::optional<Sharding>& sharding = proposals[i].sharding;
        if (!sharding) continue;
        hashes[i] = HashOfLayouts(*sharding);
        if (!site.steps.try_emplace(hashes[i], kInfinity).second) sharding.reset();
      }
      std::vector<Trial> trials(count);
      pool_.ParallelFor(count, [&](int i) {
        const std::optional<Sharding>& sharding = proposals[i].sharding;
        if (!sharding) return;
        trials[i].plan = search_.Partitioned({site.best.model}, *sharding, trials[i].work);
      });
      for (int i = 0; i < count; ++i) {
        site.solved.push_back(batch[i]);
        work_ += proposals[i].work;
        Add(std::move(trials[i]), true);
        const double seconds = hashes[i] != 0 ? site.steps.at(hashes[i]) : kInfinity;
        fits |= seconds < kInfinity;
        if (!(seconds < site.bias_seconds * (1 - kLeastGain))) continue;
        site.bias = batch[i];
        site.bias_seconds = seconds;
        site.multipliers = proposals[i].multipliers;
      }
    }
    return fits;
  }

  // A configuration may come as near to its bound as the best plan is to the least.
  std::multimap<double, Site*> SitesToProbe() {
    const EvaluatedSharding& best = *found_.best;
    std::multimap<double, Site*> sorted;
    for (const auto [ranks, count, bound] : found_.bound.configs) {
      std::optional<ParallelConfig> config =
          ConfigLike(workload_, options_.fixed, best, ranks, count);
      if (!config || bound >= best_seconds_) continue;
      double known = kInfinity;
      for (const Site& site : sites_) {
        if (!site.Has(ranks, count) || site.seconds() >= known) continue;
        known = site.seconds();
        config = site.Config({});
      }
      double promise = std::min(known, kLaterMesh * best_seconds_ * bound / found_.bound.seconds);
      if (promise > best_seconds_ * kWorthProbing) continue;
      for (const MeshChoice& mesh :
           PlainMeshes(workload_.job().cluster.devices() / ranks, Node())) {
        if (!InputsArriveAlike(*config->model, mesh)) continue;
        sorted.emplace(promise, &SiteOf(*config, mesh.searched.sizes));
        promise *= kLaterMesh;
      }
    }
    return sorted;
  }

  void Probe() {
    for (const auto& [promise, site] : SitesToProbe()) {
      if (Spent()) return;
      for (const Savings savings : SavingsToAssume(workload_.job(), options_.fixed)) {
        const std::vector<Bias> biases = FirstBiases(*found_.best, savings);
        if (!Solve(*site, {biases[0]})) continue;
        Solve(*site, biases);
        const bool near = site->seconds() <= best_seconds_ * kWorthVarying;
        if (near || !Saves(site->best.sharding.staging)) break;
      }
      Log("probed", *site);
    }
  }

  void Vary(Site& site) {
    Restage(site);
    for (std::optional<Bias> from; from != site.bias && !Spent();) {
      from = site.bias;
      Solve(site, NearbyBiases(workload_, options_.fixed, site.best, site.bias));
      if (const Site* flat = FlatOf(site)) Solve(site, {flat->bias});
      if (site.seconds() > best_seconds_ * kWorthPolishing) break;
    }
    Log("varied", site);
  }

  void Polish(Site& site) {
    Restage(site);
    for (double before = kInfinity;
         site.seconds() < before * (1 - options_.gap / 2) - kLeastGain * site.seconds();) {
      before = site.seconds();
      absl::flat_hash_set<size_t> tried;
      for (const Grain grain : {Grain::kSections, Grain::kComponents, Grain::kLayers}) {
        for (const auto& [seconds, donor] : site.donors) Cross(site, donor, grain, tried);
      }
      Restage(site);
      Log("polished", site);
    }
  }

  // The same layouts under other schedules, savers and transfers. It may overrun the budget.
  void Restage(Site& site) {
    if (site.seconds() == kInfinity || stop_()) return;
    const size_t hash = HashOfLayouts(site.best.sharding);
    if (std::exchange(site.restaged, hash) == hash) return;
    for (std::optional<Pipeline> from; from != site.best.sharding.staging.pipeline;) {
      from = site.best.sharding.staging.pipeline;
      const std::vector<Restaging> ways =
          NearbyStagings(workload_.job(), options_.fixed, site.best);
      std::vector<Trial> trials(ways.size());
      pool_.ParallelFor(static_cast<int>(ways.size()), [&](int i) {
        Sharding sharding = site.best.sharding;
        sharding.staging = ways[i].staging;
        trials[i].plan = MeshSearch(workload_, pins_, ways[i].fixed, pool_, stop_)
                             .Partitioned({site.best.model}, std::move(sharding), trials[i].work);
      });
      for (Trial& trial : trials) Add(std::move(trial), false);
      if (Spent()) break;
    }
    // A conventional layout's list may name its transfers already.
    if (!site.best.layout.empty() && site.best.sharding.staging.transfers != Transfers{}) return;
    Add({TuneTransfers(workload_, options_.fixed, site.best, stop_),
         2 * kWorkPerEvaluatedOp * site.best.model->op_count()},
        false);
  }

  // Its stages and savers are chosen again only if that could make it the best.
  Trial Child(const EvaluatedSharding& parent, Sharding sharding) const {
    Trial trial = Evaluated(parent.model, std::move(sharding));
    if (!trial.plan.ok()) return trial;
    const Evaluation& child = trial.plan->evaluation;
    const bool frees =
        Saves(parent.sharding.staging) && child.peak.total() < parent.evaluation.peak.total();
    if (frees ? child.step_seconds() < SecondsOf(parent) * kWorthPartitioning
              : !child.fits && child.step_seconds() < SecondsOf(parent)) {
      absl::StatusOr<EvaluatedSharding> other =
          search_.Partitioned({parent.model}, trial.plan->sharding, trial.work);
      if (other.ok() && other->Beats(*trial.plan)) trial.plan = std::move(other);
    }
    return trial;
  }

  // All parts of a batch are tried on one parent, and those that gain are then tried on the best.
  // Many donors have a part in common, and `tried` has their hashes.
  void Cross(Site& site, const Sharding& donor, Grain grain, absl::flat_hash_set<size_t>& tried) {
    if (Spent() || site.seconds() == kInfinity) return;
    const Model& model = *site.best.model;
    const Sharding blank(model, site.mesh);
    std::deque<ShardingPart> waiting;
    for (ShardingPart& part : DifferingParts(model, site.best.sharding, donor, grain)) {
      const size_t hash = HashOfLayouts(WithPart(model, blank, donor, part));
      if (!tried.insert(absl::HashOf(hash, part.ops, part.values)).second) continue;
      waiting.push_back(std::move(part));
    }
    while (!waiting.empty() && !Spent()) {
      std::vector<std::pair<ShardingPart, Sharding>> batch;
      for (; !waiting.empty() && batch.size() < kBatch; waiting.pop_front()) {
        Sharding child = WithPart(model, site.best.sharding, donor, waiting.front());
        child.mesh = site.mesh;
        child.direct_routes = false;
        if (!site.steps.try_emplace(HashOfLayouts(child), kInfinity).second) continue;
        batch.emplace_back(std::move(waiting.front()), std::move(child));
      }
      std::vector<Trial> trials(batch.size());
      pool_.ParallelFor(static_cast<int>(batch.size()),
                        [&](int i) { trials[i] = Child(site.best, std::move(batch[i].second)); });
      const double to_beat = site.seconds() * (1 - kLeastGain);
      for (size_t i = 0; i < batch.size(); ++i) {
        if (trials[i].seconds() < to_beat) waiting.push_front(std::move(batch[i].first));
        Add(std::move(trials[i]), false);
      }
    }
  }

  void Log(const char* step, const Site& site) const {
    VLOG(1) << step << " pp " << site.ranks() << ", " << site.best.model->micro_batches
            << " micro-batches, mesh " << site.mesh.ToString() << ": " << site.seconds()
            << " s, work " << work_;
  }

  const Workload& workload_;
  const Pins& pins_;
  const PlannerOptions& options_;
  ThreadPool& pool_;
  SearchState& found_;
  double budget_;
  const StopCheck stop_ = [this] { return options_.OutOfTime(); };
  MeshSearch search_;
  std::deque<Site> sites_;
  double best_seconds_ = kInfinity;
  double work_ = 0, last_work_ = 0;
};

}  // namespace

bool IsWorthRefining(const Model& model) {
  return BudgetFor(model) >= kFewestEvaluations * kWorkPerEvaluatedOp * model.op_count();
}

void RefineOnSimulator(const Workload& workload, const Pins& pins, const PlannerOptions& options,
                       ThreadPool& pool, SearchState& found) {
  const Model& model = workload.job().model;
  const double to_beat = std::min(found.BestSeconds(), options.known_seconds);
  if (found.met.empty() || found.wide || !(found.bound.seconds > 0) ||
      found.BestSeconds() > to_beat * kWorthPolishing) {
    return;
  }
  const double open = 1 - found.bound.seconds / to_beat - options.gap;
  const double budget = BudgetFor(model) * std::min(open / kWideGap, 1.0);
  if (budget < kFewestEvaluations * kWorkPerEvaluatedOp * model.op_count()) return;
  Refiner(workload, pins, options, pool, found, budget).Run();
}

}  // namespace shardwright
