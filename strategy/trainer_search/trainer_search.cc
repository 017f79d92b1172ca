#include "strategy/trainer_search/trainer_search.h"

#include <glog/logging.h>

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "strategy/allocation/idle_devices.h"
#include "strategy/search/step_bound.h"
#include "strategy/space/layout_check.h"
#include "strategy/trainer_search/branch.h"

namespace shardwright {
namespace {

// In the solver's units, of which a core does about 10^10 a second.
constexpr double kWorkBudget = 2e11;
// A quick search gets more where each trace takes more, by the operators of the folded model.
constexpr double kQuickBudget = 8e9, kQuickBudgetPerOp = 8e7;
constexpr double kSmallestBudget = 1e10, kQuickSmallestBudget = 3e8;
constexpr double kExactWork = 2e10;  // Until then, it also looks for what gains less than the gap.
constexpr double kSureWork = 1e9;    // That it gets to find a fit, however soon it should stop.
constexpr double kWorkPerReportedOp = 2e6;  // Between reports, each of which evaluates the model.
// So many branches are worked on at once. They do not see each other's results, whatever the
// threads. One that is only bounded counts less.
constexpr double kWave = 16, kBoundedShare = 0.25;
constexpr double kRounding = 1e-6;

using Counts = std::vector<int64_t>;  // Devices, by part.

// A guess at its best step. The bounds leave out most of the bubble, and gathering rows for the
// experts' own split. A pipeline has many layouts and an offload seldom wins, so both come later,
// when there is a good step to beat.
double Promise(const Branch& branch, Aim aim) {
  constexpr double kLater = 0.15;
  if (aim == Aim::kSmallest) return branch.bound.bytes;
  double factor = branch.variant == &branch.space().variants().front() ? 1 : 1 + kLater;
  if (branch.depth == Branch::kProfiledSplit) {
    const LayoutSpec& spec = branch.split->spec;
    factor += static_cast<double>(spec.pp - 1) / static_cast<double>(2 * branch.count) +
              (spec.pp > 1 ? kLater : 0) + (spec.etp > 1 ? kLater : 0);
  }
  return branch.bound.seconds * factor;
}

class TrainerSearch {
 public:
  TrainerSearch(Trainer trainer, const Job& job, ClusterParts parts, const PlannerOptions& options)
      : trainer_(trainer), job_(job), parts_(parts), options_(options), pool_(options.threads) {}

  absl::StatusOr<PlannerResult> Run(const Counts& counts, bool may_idle) && {
    const TrainerSpace& all = Open(counts);
    SW_RETURN_IF_ERROR(Check(all));
    floor_seconds_ = StepBound::Of(all.workload(), {.pp = 1, .micro_batches = 1}).product_seconds;
    const auto floor_of = [&](int64_t devices) {
      return floor_seconds_ * static_cast<double>(all.devices().used.cluster.devices()) /
             static_cast<double>(devices);
    };
    std::vector<FewerDevices> fewer;
    if (may_idle) fewer = ListFewerDevices(all.workload(), options_.fixed);
    std::erase_if(fewer, [](const FewerDevices& each) { return !each.rounder; });
    found_.aim = options_.full_sweep ? Aim::kEvery : Aim::kFastest;
    const int ops = all.workload().FoldedMicroModel(1).model.op_count();
    budget_ = options_.quick ? std::max(kQuickBudget, kQuickBudgetPerOp * ops) : kWorkBudget;
    for (const LayoutSpec& spec : options_.start) PushStart(all, spec);
    for (size_t next = 0;; ++next) {
      unopened_seconds_ = next < fewer.size() ? floor_of(fewer[next].count) : kInfinity;
      SW_RETURN_IF_ERROR(Search(spaces_.back()));
      if (next == fewer.size() || !found_.Wants({unopened_seconds_})) break;
      if (Spent() && (found_.best.fits() || !spaces_.back().groups().empty())) break;
      Open({fewer[next].count});
    }
    const double bound = LowerBound();
    if (!found_.best.fits() && !options_.cancelled()) SW_RETURN_IF_ERROR(SearchSmallest());
    VLOG(1) << NameOf(trainer_) << ": " << found_.evaluated << " layouts evaluated, work "
            << Work();
    if (found_.best.variant == nullptr) {
      return options_.cancelled() ? absl::CancelledError("the search was cancelled") : NoLayout();
    }
    SW_ASSIGN_OR_RETURN(PlannerResult result, Result(bound));
    if (cut_short_) result.caveats.stopped = options_.ReasonToStop();
    return result;
  }

 private:
  const TrainerSpace& Open(const Counts& counts) {
    return spaces_.emplace_back(trainer_, job_, DeviceAllocation::Of(parts_, counts),
                                options_.fixed);
  }

  absl::Status Check(const TrainerSpace& space) const {
    const Workload& workload = space.workload();
    const std::string place = absl::StrCat("--framework ", NameOf(trainer_));
    if (space.facts().layers == 0 || workload.extents().sequence == 1 ||
        job_.model.graph.holds_backward) {
      return BadInput(place, ": it trains language models, and this model has no layers over a ",
                      "sequence, or has its own optimizer step");
    }
    SW_RETURN_IF_ERROR(At(place, CheckJob(trainer_, space.facts(), workload.job().execution())));
    return At("--fix " + Quote(options_.fixed.ToString()),
              CheckFixed(WithoutMootKeys(options_.fixed, workload), workload));
  }

  absl::Status NoLayout() const {
    const std::string fixed = options_.fixed.ToString();
    const Objection objection = found_.objection ? found_.objection : spaces_[0].objection();
    return BadInput("--framework ", NameOf(trainer_), ": it can run no layout of this job on ",
                    spaces_[0].devices().used.cluster.devices(), " devices",
                    fixed.empty() ? "" : " with " + fixed, objection ? ": " : "",
                    objection.ToStatus().message());
  }

  double Work() const {
    double work = found_.work;
    for (const TrainerSpace& space : spaces_) work += space.work();
    return work;
  }

  // Whether there is enough to show to stop on request. It is settled between waves.
  bool MayStop() const {
    if (found_.aim == Aim::kSmallest) return found_.best.variant != nullptr;
    return found_.best.fits() || Work() >= kSureWork;
  }

  bool Spent() {
    const bool stopped = options_.cancelled() || (MayStop() && options_.OutOfTime());
    cut_short_ |= stopped;
    return stopped || (MayStop() && Work() >= budget_ && found_.aim != Aim::kEvery);
  }

  void Push(const Branch& branch) {
    queues_[branch.depth].emplace(Promise(branch, found_.aim), branch);
  }

  // A layout that is good elsewhere gives an early one to beat. Its branch comes again in its turn.
  void PushStart(const TrainerSpace& space, const LayoutSpec& start) {
    const auto degrees = [](const LayoutSpec& s) {
      return std::tuple(s.dp, s.tp, s.pp, s.cp, s.ep, s.expert_tp(), s.sp, s.cp_mode);
    };
    const int64_t parts = job_.model.Batch() / start.micro;
    if (!space.workload().CheckMicroBatches(parts).ok()) return;
    for (const TrainerSpace::Group& group : space.groups()) {
      for (const TrainerSpace::Split& split : group) {
        const int64_t count = parts / start.dp;
        if (degrees(split.spec) != degrees(start) || std::ranges::count(split.counts, count) == 0) {
          continue;
        }
        Branch branch{&space.variants().front(), &group, Branch::kSplit, {}, &split, count};
        for (const Overlap& overlap : space.OverlapsOf(branch.Spec())) {
          branch.overlap = overlap;
          Push(branch);
        }
      }
    }
  }

  // Its layouts stay unknown.
  void Leave(const Branch& branch, bool within_gap) {
    if (found_.aim == Aim::kSmallest) return;
    left_seconds_ = std::min(left_seconds_, branch.bound.seconds);
    if (!within_gap && branch.variant == &branch.space().variants().front()) {
      unreached_ += branch.Size();
    }
  }

  std::vector<Branch> NextWave(double size) {
    const bool dives = found_.best.variant == nullptr;
    const bool exact = Work() < kExactWork || found_.aim != Aim::kFastest;
    std::vector<Branch> wave;
    while (size > 0) {
      std::multimap<double, Branch>* first = nullptr;
      for (std::multimap<double, Branch>& queue : queues_) {
        if (queue.empty()) continue;
        if (first == nullptr || dives || queue.begin()->first <= first->begin()->first) {
          first = &queue;
        }
      }
      if (first == nullptr) break;
      const Branch branch = first->extract(first->begin()).mapped();
      if (!found_.Wants(branch.bound)) continue;
      if (!exact && !dives &&
          branch.bound.seconds > found_.best.layout.seconds * (1 - options_.gap)) {
        Leave(branch, true);
        continue;
      }
      wave.push_back(branch);
      size -= branch.depth == Branch::kSplit || branch.depth == Branch::kGroup ? kBoundedShare : 1;
    }
    return wave;
  }

  absl::Status RunWave(const std::vector<Branch>& wave) {
    const auto count = static_cast<int>(wave.size());
    std::vector<Findings> found(count, {found_.aim, found_.best});
    std::vector<std::vector<Branch>> parts(count);
    std::vector<absl::StatusOr<bool>> ended(count, true);
    const bool may_stop = MayStop();
    const StopCheck stop = [&] { return may_stop ? options_.OutOfTime() : options_.cancelled(); };
    pool_.ParallelFor(count, [&](int i) {
      if (stop()) {
        ended[i] = false;
      } else if (wave[i].depth == Branch::kProfiledSplit) {
        ended[i] = EvaluateBranch(wave[i], stop, found[i]);
      } else if (absl::Status status = Deepen(wave[i], found[i], parts[i]); !status.ok()) {
        ended[i] = std::move(status);
      }
    });
    for (int i = 0; i < count; ++i) {
      SW_RETURN_IF_ERROR(ended[i].status());
      if (!*ended[i]) Leave(wave[i], false);
      cut_short_ |= !*ended[i];
      found_.best.Offer(found[i].best);
      if (!found_.objection) found_.objection = found[i].objection;
      found_.evaluated += found[i].evaluated;
      found_.work += found[i].work;
      for (const Branch& part : parts[i]) Push(part);
    }
    return absl::OkStatus();
  }

  absl::Status Search(const TrainerSpace& space) {
    for (const TrainerSpace::Variant& variant : space.variants()) {
      for (const TrainerSpace::Group& group : space.groups()) Push({&variant, &group});
    }
    for (double size = 1;; size = std::min(size + 1, kWave)) {
      const std::vector<Branch> wave = NextWave(size);
      if (wave.empty()) return absl::OkStatus();
      if (Spent()) {
        for (const Branch& branch : wave) Leave(branch, false);
        continue;
      }
      const double before = found_.best.layout.seconds;
      SW_RETURN_IF_ERROR(RunWave(wave));
      VLOG_IF(2, found_.best.layout.seconds < before)
          << found_.best.layout.spec.ToString() << ": " << found_.best.layout.seconds << " s, work "
          << Work();
      SW_RETURN_IF_ERROR(Report());
    }
  }

  absl::Status SearchSmallest() {
    found_.aim = Aim::kSmallest;
    budget_ = Work() + (options_.quick ? kQuickSmallestBudget : kSmallestBudget);
    for (const TrainerSpace& space : spaces_) {
      if (found_.best.variant == nullptr) SW_RETURN_IF_ERROR(Search(space));
    }
    return absl::OkStatus();
  }

  // On all but the best layout.
  double LowerBound() const {
    double bound = std::min(left_seconds_, unopened_seconds_);
    for (const std::multimap<double, Branch>& queue : queues_) {
      for (const auto& [promise, branch] : queue) bound = std::min(bound, branch.bound.seconds);
    }
    return std::max(bound, floor_seconds_);
  }

  absl::Status Report() {
    const double seconds = found_.best.layout.seconds;
    if (options_.quick || found_.aim == Aim::kSmallest || seconds >= reported_seconds_ ||
        Work() < next_report_) {
      return absl::OkStatus();
    }
    reported_seconds_ = seconds;
    next_report_ = Work() + kWorkPerReportedOp * job_.model.op_count();
    SW_ASSIGN_OR_RETURN(const PlannerResult result, Result(LowerBound()));
    const Evaluation& cost = result.plan.evaluation;
    if (cost.fits) options_.on_progress({0, 0, cost.step_seconds(), [&] { return result; }});
    return absl::OkStatus();
  }

  // The best layout on the whole model, as `evaluate` would find it.
  absl::StatusOr<PlannerResult> Result(double bound) {
    const Incumbent& best = found_.best;
    auto allocation = std::make_shared<DeviceAllocation>(best.variant->space.devices());
    allocation->used.cluster = best.variant->jobs.With(best.overlap).cluster;
    const bool whole = parts_.size() == 1 && allocation->devices == DevicesByPart(parts_);
    allocation->baseline_devices = {whole ? Counts() : allocation->devices};
    const Workload workload(allocation->Narrow(job_), options_.fixed.attention == 1);
    const Sweep sweep{{{std::string(NameOf(trainer_)), best.layout.spec}}};
    PlannerResult result{.floor_seconds = floor_seconds_, .layouts_evaluated = found_.evaluated};
    SW_ASSIGN_OR_RETURN(result.baselines,
                        EvaluateBaselines(workload, sweep, std::nullopt, pool_, NeverStop));
    result.plan = *result.baselines[0].evaluated;
    result.allocation = std::move(allocation);

    int64_t size = 0;
    for (const TrainerSpace& space : spaces_) {
      for (const TrainerSpace::Group& group : space.groups()) size += space.SizeOf(group);
    }
    result.layouts_evaluated = std::clamp<int64_t>(found_.evaluated, 1, size);
    result.caveats.unreached_layouts = std::min(unreached_, size - result.layouts_evaluated);
    result.layouts_pruned = size - result.layouts_evaluated - result.caveats.unreached_layouts;
    bound = std::min(bound, best.layout.seconds);
    if (const Evaluation& cost = result.plan.evaluation; cost.fits) {
      const double seconds = cost.step_seconds();
      // The folded model differs from the whole by rounding.
      if (bound > seconds * (1 - kRounding)) bound = seconds;
      result.status =
          bound >= seconds * (1 - options_.gap) ? PlanStatus::kOptimal : PlanStatus::kFeasible;
    } else {
      result.status = bound == kInfinity ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
      result.caveats.micro_batching = workload.parts().status();
    }
    result.lower_bound_seconds = bound;
    return result;
  }

  const Trainer trainer_;
  const Job& job_;
  const ClusterParts parts_;
  const PlannerOptions& options_;
  ThreadPool pool_;
  std::deque<TrainerSpace> spaces_;  // The most devices first.
  std::array<std::multimap<double, Branch>, Branch::kProfiledSplit + 1> queues_;  // By depth.
  Findings found_;
  double budget_ = 0, floor_seconds_ = 0;
  // Bounds on the branches that were left, and on the spaces of fewer devices.
  double left_seconds_ = kInfinity, unopened_seconds_ = kInfinity;
  int64_t unreached_ = 0;
  bool cut_short_ = false;
  double reported_seconds_ = kInfinity, next_report_ = 0;
};

}  // namespace

absl::StatusOr<PlannerResult> FindTrainerPlan(Trainer trainer, const Job& job, ClusterParts parts,
                                              const PlannerOptions& options) {
  const std::string place = absl::StrCat("--framework ", NameOf(trainer));
  if (options.mesh || !options.pins.empty()) {
    return BadInput(place, ": it has only conventional layouts, so it takes no --mesh or --pin; ",
                    "give degrees in --fix, as in tp=2,pp=4");
  }
  const Choices& fixed = options.fixed;
  SW_ASSIGN_OR_RETURN(const DeviceChoices devices,
                      At("--fix " + Quote(fixed.ToString()), DeviceChoices::From(parts, fixed)));
  const Counts counts = CountByPart(parts, devices.ranges);
  if (devices.grouped) return BadInput(place, ": it has one layout for all devices, and no groups");
  if (devices.ranges.size() > 1) {
    Choices one{.devices = Counts(counts.size())};
    one.devices[devices.ranges[0].part] = devices.ranges[0].count;
    return BadInput(place, ": it shares its work evenly, so it is planned for one kind of node; ",
                    "choose one, as with --fix ", one.ToString());
  }
  // A module's ranks have been launched already.
  const bool may_idle =
      parts.size() == 1 && !devices.given && !fixed.dp && !job.model.graph.outputs_like_inputs;
  return TrainerSearch(trainer, job, parts, options).Run(counts, may_idle);
}

Choices ChosenSettings(const PlannerResult& result) {
  const Execution& execution = result.allocation->used.cluster.runtime.execution;
  const auto [activations, optimizer, parameters] = execution.offload;
  Choices chosen{.overlap = KeyOf(execution.overlap)};
  if (execution.offload != Offload{}) {
    chosen.offload = (activations ? 1 : 0) + (optimizer ? 2 : 0) + (parameters ? 4 : 0);
  }
  return chosen;
}

}  // namespace shardwright
