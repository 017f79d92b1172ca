#include "strategy/bound/load_bound.h"

#include <glog/logging.h>

#include <algorithm>
#include <optional>

#include "strategy/bound/paced_bound.h"
#include "strategy/bound/relaxation.h"
#include "strategy/bound/step_sums.h"

namespace shardwright {
namespace {

// In the solver's units.
constexpr double kBoundBudget = 5e9, kTreeBudget = 1.2e9, kMostTreeWork = 3e8, kWorkPerColumn = 1e5;
constexpr int kMostColumns = 40;
constexpr double kNearEnough = 5e-4;
// The next weights keep this share of the best, which damps their swings.
constexpr double kSmoothing = 0.5;
// A bound may be above its exact value by the rounding of its sums.
constexpr double kSafely = 1 - 1e-9;

class BoundSearch {
 public:
  BoundSearch(const Workload& workload, const Choices& fixed, double ceiling,
              const std::vector<ConfigBound>& configs)
      : workload_(workload),
        fixed_(fixed),
        cluster_(workload.job().cluster),
        ceiling_(ceiling),
        alone_(cluster_, Mesh::Of({1})),
        configs_(configs.size()) {
    const Model& model = workload.job().model;
    const LayoutSpec spec = fixed.OrDefaults();
    for (size_t i = 0; i < configs.size(); ++i) {
      const auto [ranks, micro_batches, seconds] = configs[i];
      const bool several = ranks > 1 && 2 * ranks <= std::ssize(model.blocks) && fixed.vpp != 1;
      const bool one = !several || (spec.vpp == 1 && !IsV(spec.schedule));
      for (const bool own : {false, true}) {
        if (!(own ? several : one)) continue;
        branches_.push_back(
            {i, ScheduleFacts(static_cast<int>(ranks), micro_batches, own, model.training),
             seconds});
      }
    }
  }

  void Run(StepBound& bound, const StopCheck& should_stop) && {
    Branch* least = nullptr;
    do {
      least = &*std::ranges::min_element(branches_, {}, &Branch::seconds);
    } while (least->seconds < ceiling_ && work_ < kBoundBudget && !should_stop() && Raise(*least));
    VLOG(1) << "bound " << least->seconds << " s, at pp " << least->facts.ranks << ", vpp "
            << least->facts.chunks << ", " << least->facts.micro_batches << " micro-batches, work "
            << work_;
    bound.seconds = least->seconds;
    for (ConfigBound& config : bound.configs) config.seconds = kInfinity;
    for (const Branch& branch : branches_) {
      double& seconds = bound.configs[branch.config].seconds;
      seconds = std::min(seconds, branch.seconds);
    }
  }

 private:
  // What the branches with the same ranks and micro-batches share.
  struct Config {
    std::optional<Relaxation> relaxation;
    std::optional<PacedBound> paced;
    double work() const {
      return (relaxation ? relaxation->work() : 0) + (paced ? paced->work() : 0);
    }
  };
  struct Branch {
    size_t config;
    ScheduleFacts facts;
    double seconds;
    std::optional<StepSums> sums;
    std::vector<Loads> columns;
    StepSums::Weights best, next;
    double average = 0;  // Under the best weights.
    bool converged = false;
    bool packed = false;  // Under those too.
  };

  Relaxation& RelaxationOf(const Branch& branch) {
    std::optional<Relaxation>& relaxation = configs_[branch.config].relaxation;
    if (relaxation) return *relaxation;
    const int64_t devices = cluster_.devices() / branch.facts.ranks;
    return relaxation.emplace(workload_, fixed_, static_cast<int64_t>(branch.facts.micro_batches),
                              ceiling_,
                              rates_.try_emplace(devices, cluster_, devices).first->second, alone_);
  }

  void Offer(Branch& branch, double seconds) const {
    branch.seconds = std::max(branch.seconds, std::min(seconds * kSafely, ceiling_));
  }

  // Takes one step, if any is left.
  bool Raise(Branch& branch) {
    const Config& config = configs_[branch.config];
    work_ -= config.work();
    Relaxation& relaxation = RelaxationOf(branch);
    bool stepped = true;
    if (branch.sums && !branch.packed && (branch.converged || branch.columns.size() == 1)) {
      const StepSums::Combination sum = branch.sums->Combine(branch.best, true);
      if (branch.facts.ranks > 1 && sum.share > 0) {
        Offer(branch, sum.Seconds(relaxation.CostOfBusiestRank(sum.multipliers, branch.facts)));
      }
      branch.packed = true;
    } else if (!branch.converged) {
      AddColumn(branch, relaxation);
    } else {
      stepped = branch.sums && !branch.sums->WeighsMemory(branch.best) && Pace(branch, relaxation);
    }
    work_ += config.work();
    return stepped;
  }

  void AddColumn(Branch& branch, Relaxation& relaxation) {
    if (!branch.sums) {
      branch.sums = StepSums(
          branch.facts, {cluster_.device.overlap_slowdown, fixed_.schedule != 0,
                         relaxation.Travelling(branch.facts), workload_.job().memory_limit_bytes,
                         cluster_.device.host_memory_bytes, ceiling_});
      branch.best = branch.next = latest_;
    }
    const StepSums::Combination sum = branch.sums->Combine(branch.next);
    const Loads& loads =
        branch.columns.emplace_back(relaxation.OfAverageRank(sum.multipliers, branch.facts));
    if (const double seconds = sum.Seconds(loads.Dot(sum.multipliers)); seconds > branch.average) {
      branch.average = seconds;
      branch.best = branch.next;
      branch.packed = false;
      Offer(branch, seconds);
    }
    double most = 0;
    std::tie(branch.next, most) = branch.sums->BestFor(branch.columns);
    for (size_t i = 0; branch.columns.size() > 2 && i < branch.best.size(); ++i) {
      branch.next[i] += kSmoothing * (branch.best[i] - branch.next[i]);
    }
    work_ += kWorkPerColumn * static_cast<double>(branch.columns.size());
    branch.converged =
        most <= branch.average * (1 + kNearEnough) || branch.columns.size() == kMostColumns;
    if (branch.converged || branch.columns.size() > 2) latest_ = branch.best;
  }

  bool Pace(Branch& branch, const Relaxation& relaxation) {
    std::optional<PacedBound>& paced = configs_[branch.config].paced;
    const double before = paced ? paced->work() : 0;
    if (!paced) {
      if (tree_work_ >= kTreeBudget) return false;
      const BoundSetting& folded = relaxation.setting();
      if (DegreeTree::Work({workload_.job(), folded.rates, alone_}) > kMostTreeWork) return false;
      paced.emplace(folded, workload_.MicroModel(folded.job.model.micro_batches));
    }
    const auto rises = [&] {
      const double known = branch.seconds;
      Offer(branch, paced->Seconds(branch.facts, relaxation.Overhead(branch.facts),
                                   relaxation.Travelling(branch.facts)));
      return branch.seconds > known;
    };
    if (rises()) return true;  // By the work of the other branch.
    if (paced->done() || tree_work_ >= kTreeBudget) return false;
    paced->Raise();
    tree_work_ += paced->work() - before;
    rises();
    return true;
  }

  const Workload& workload_;
  const Choices& fixed_;
  const Cluster& cluster_;
  double ceiling_;
  MeshTopology alone_;
  std::map<int64_t, LinkRates> rates_;  // By a stage's devices.
  std::vector<Config> configs_;
  std::vector<Branch> branches_;
  StepSums::Weights latest_;         // Where a new branch starts.
  double work_ = 0, tree_work_ = 0;  // The first includes the second.
};

}  // namespace

StepBound RaiseBound(StepBound start, const Workload& workload, const Choices& fixed,
                     double known_seconds, const StopCheck& should_stop) {
  if (known_seconds == kInfinity || !(start.seconds > 0) || start.configs.empty()) return start;
  BoundSearch(workload, fixed, known_seconds, start.configs).Run(start, should_stop);
  return start;
}

}  // namespace shardwright
