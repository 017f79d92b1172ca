#include "strategy/allocation/allocate.h"

#include <glog/logging.h>

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "strategy/allocation/group_search.h"
#include "strategy/allocation/idle_devices.h"
#include "strategy/allocation/lower_bound.h"
#include "strategy/solver/solver.h"
#include "strategy/space/pins.h"

namespace shardwright {
namespace {

constexpr int kMostCountsTried = 5, kMostCountsTriedToFit = 2;
// No plan comes nearer than this to the time of its kernels, shared perfectly.
constexpr double kLeastOverhead = 1.05;
// A search of the operators may gain so much on conventional layouts.
constexpr double kOperatorsGain = 1.03;

using Counts = std::vector<int64_t>;  // Devices, by part.

double FittingSeconds(const EvaluatedSharding& plan) {
  return plan.evaluation.fits ? plan.evaluation.step_seconds() : kInfinity;
}

absl::Status NoGroupedLayout() {
  return BadInput("no groups have these degrees: each group's dp x tp x pp x cp must be its ",
                  "devices, its dp must divide a micro-batch, and each stage needs a block");
}

GroupSearchOptions GroupOptionsFor(const Choices& fixed, const DeviceChoices& devices) {
  const auto allowed = [&](Grouping grouping) {
    return !fixed.groups || *fixed.groups == static_cast<int64_t>(grouping);
  };
  const bool mixed = devices.ranges.front().part != devices.ranges.back().part;
  return {.fixed = fixed,
          .divisions = {devices.ranges},
          .exact = devices.given || !mixed,
          .stages = allowed(Grouping::kStages),
          // On a uniform cluster, only on request: data parallelism does the same.
          .replicas = allowed(Grouping::kReplicas) && (mixed || fixed.groups),
          .reverses = mixed};
}

class Allocator {
 public:
  Allocator(const Job& job, ClusterParts parts, const PlannerOptions& options,
            DeviceChoices devices)
      : job_(job), parts_(parts), options_(options), devices_(std::move(devices)) {}

  absl::StatusOr<PlannerResult> Run() && {
    const Choices& fixed = options_.fixed;
    const Model& model = job_.model;
    SW_ASSIGN_OR_RETURN(const Pins pins, Pins::Resolve(model, options_.pins, options_.framework));
    // A module's ranks have been launched already.
    const bool captured = model.graph.outputs_like_inputs;
    may_idle_ = !devices_.given && !captured && !options_.mesh && pins.rank() == 0 && !fixed.dp;
    const bool free =
        options_.pins.empty() && !options_.mesh && options_.framework == TargetFramework::kAny;
    if (devices_.grouped && !free) {
      return BadInput("groups have conventional layouts of their own, so they take no --mesh, ",
                      "--pin or --framework");
    }
    // A stage may have to draw another's random numbers again, which takes the same mesh.
    const bool draws = captured && parts_[0].cluster.runtime.name == kDefaultRuntime &&
                       std::ranges::count(model.graph.ops, "random", &Op::type) > 0;
    const bool may_group = devices_.grouped || (free && fixed.groups != 0 && !draws);
    const Counts counts = CountByPart(parts_, devices_.ranges);
    const bool several = devices_.ranges.size() > 1;
    const ClusterPart whole = AsWeakest(parts_, counts);
    std::vector<std::vector<DeviceRange>> stacks;
    if (may_group && parts_.size() == 1 && !several && fixed.pp != 1 && !fixed.dp) {
      stacks = DivisionsForStacks(model, whole.cluster);
    }
    if (parts_.size() > 1 || several || !stacks.empty()) {
      shared_ = SharedBound::Of(job_, parts_, fixed);
      open_bound_ = shared_->seconds;
    }
    if (may_group && several) SW_RETURN_IF_ERROR(TryGroups(MixedDivisions()));
    if (!devices_.grouped) SW_RETURN_IF_ERROR(SearchUniform(counts));
    for (int part = 0; may_idle_ && several && !devices_.grouped && part < parts_.size(); ++part) {
      Counts alone(parts_.size());
      alone[part] = counts[part];
      SW_RETURN_IF_ERROR(SearchUniform(alone));
    }
    if (!stacks.empty() && best_) SW_RETURN_IF_ERROR(TryGroups(std::move(stacks)));
    if (best_) {
      if (const StopReason reason = options_.ReasonToStop(); reason != StopReason::kNone) {
        best_->caveats.stopped = reason;
      } else {
        open_bound_ = kInfinity;
      }
      return Finished(*best_, baselines_);
    }
    if (options_.cancelled()) return absl::CancelledError("the search was cancelled");
    return refusal_.ok() ? At("--fix " + Quote(fixed.ToString()), NoGroupedLayout()) : refusal_;
  }

 private:
  using NamedBaselines = std::vector<std::pair<Baseline, Counts>>;

  // Without any plan to return, the search goes on whatever the time.
  bool Stopped() const { return best_ ? options_.OutOfTime() : options_.cancelled(); }

  // All the parts, and then without the slowest, down to two.
  std::vector<std::vector<DeviceRange>> MixedDivisions() const {
    std::vector<std::vector<DeviceRange>> divisions = {devices_.ranges};
    while (may_idle_ && options_.fixed.by_group.empty() && divisions.back().size() > 2) {
      std::vector<DeviceRange> fewer = divisions.back();
      fewer.erase(std::ranges::min_element(fewer, {}, [&](const DeviceRange& range) {
        return parts_[range.part].cluster.device.f16_flops * static_cast<double>(range.count);
      }));
      divisions.push_back(std::move(fewer));
    }
    return divisions;
  }

  absl::Status TryGroups(std::vector<std::vector<DeviceRange>> divisions) {
    const SharedBound shared = shared_.value_or(SharedBound{});
    bound_ = std::min(bound_, shared.seconds);
    if (!devices_.grouped && (Stopped() || shared.seconds >= known_seconds_ * (1 - options_.gap))) {
      return absl::OkStatus();
    }
    GroupSearchOptions search = GroupOptionsFor(options_.fixed, devices_);
    search.divisions = std::move(divisions);
    search.exact |= !may_idle_;
    search.known_seconds = known_seconds_;
    search.threads = options_.threads;
    // Unless only groups will do, a plan with one mesh can stand in.
    search.should_stop = [this] { return devices_.grouped ? Stopped() : options_.OutOfTime(); };
    SW_ASSIGN_OR_RETURN(std::optional<AllocatedPlan> found, SearchGroups(job_, parts_, search));
    if (!found || (!found->plan.evaluation.fits && !devices_.grouped)) return absl::OkStatus();
    // No other trainer can run it, so it must win by more than the gap.
    const double seconds = FittingSeconds(found->plan) / (1 - std::min(options_.gap, 0.5));
    if (best_ && seconds >= known_seconds_) return absl::OkStatus();
    PlannerResult result = best_.value_or(PlannerResult{});
    result.plan = std::move(found->plan);
    result.caveats = {.unreached_layouts = result.caveats.unreached_layouts};
    result.cost_graph.reset();
    result.lower_bound_seconds = shared.seconds;
    result.allocation = std::make_shared<const DeviceAllocation>(std::move(found->allocation));
    best_ = std::move(result);
    known_seconds_ = seconds;
    options_.on_progress(
        {0, 0, FittingSeconds(best_->plan), [this] { return Finished(*best_, baselines_); }});
    return absl::OkStatus();
  }

  bool Displaces(const EvaluatedSharding& plan) const {
    if (!best_) return true;
    return known_seconds_ < kInfinity ? FittingSeconds(plan) < known_seconds_
                                      : plan.Beats(best_->plan);
  }

  // FindPlan on those devices. Only a search that is `shown` passes its own plans on.
  absl::StatusOr<PlannerResult> Search(const Counts& counts, bool quick, double known_seconds,
                                       bool shown) {
    const auto allocation =
        std::make_shared<const DeviceAllocation>(DeviceAllocation::Of(parts_, counts));
    PlannerOptions own = options_;
    own.quick |= quick;
    std::erase_if(own.start, [&](const LayoutSpec& s) {
      return s.dp * s.tp * s.cp * s.pp != allocation->used.cluster.devices();
    });
    own.known_seconds = std::min(own.known_seconds, known_seconds);
    own.on_progress = [&](const Progress& now) {
      if (best_ && !(shown && now.best_seconds < known_seconds_)) return;
      options_.on_progress({now.meshes_done, now.mesh_count, now.best_seconds, [&] {
                              PlannerResult result = now.best();
                              result.allocation = allocation;
                              NamedBaselines baselines = baselines_;
                              Merge(result, baselines);
                              return Finished(std::move(result), baselines);
                            }});
    };
    SW_ASSIGN_OR_RETURN(PlannerResult result, FindPlan(allocation->Narrow(job_), own));
    VLOG(1) << allocation->used.cluster.devices() << " of " << allocation->used.cluster.device.name
            << (own.quick ? ", quickly: " : ": ") << FittingSeconds(result.plan) << " s";
    result.allocation = allocation;
    return result;
  }

  // Nodes are left out from the last part on. Nothing if that would split a node.
  std::optional<Counts> Reduced(Counts counts, int64_t devices) const {
    for (int64_t& count : counts) devices -= count = std::min(count, devices);
    return CheckDevices(parts_, counts).ok() ? std::optional(counts) : std::nullopt;
  }

  // With one mesh on those devices, or on fewer.
  absl::Status SearchUniform(const Counts& counts) {
    const DeviceAllocation all = DeviceAllocation::Of(parts_, counts);
    const Job job = all.Narrow(job_);
    const Choices& fixed = options_.fixed;
    std::vector<FewerDevices> fewer;
    if (may_idle_) fewer = ListFewerDevices(Workload(job), fixed);
    double work = 0;  // Device-seconds.
    if (!fewer.empty()) {
      work = SharedBound::Of(job_, {&all.used, 1}, fixed).seconds *
             static_cast<double>(job.cluster.devices());
      open_bound_ = std::min(open_bound_, work / static_cast<double>(fewer[0].count));
    }
    if (Stopped()) return absl::OkStatus();
    // What cannot win is still asked for its baselines.
    absl::StatusOr<PlannerResult> whole = Search(counts, false, known_seconds_, true);
    if (!whole.ok()) return Note(whole.status());
    bound_ = std::min(bound_, whole->lower_bound_seconds);
    Merge(*whole, baselines_);
    const double to_beat = FittingSeconds(whole->plan) * (1 - options_.gap);
    double conventional = to_beat * kOperatorsGain;
    double best_baseline = kInfinity;
    for (const Baseline& each : whole->baselines) {
      best_baseline = std::min(best_baseline, FittingSeconds(*each.evaluated));
    }
    if (best_baseline < kInfinity) conventional = std::max(conventional, best_baseline);
    Offer(*std::move(whole));
    SW_RETURN_IF_ERROR(SearchFewer(counts, fewer, work, to_beat, conventional));
    for (const FewerDevices& each : fewer) {
      const double least = work / static_cast<double>(each.count);
      if (least >= bound_) break;
      const std::optional<Counts> own = Reduced(counts, each.count);
      if (!own || !(each.rounder || each.half)) continue;
      const DeviceAllocation some = DeviceAllocation::Of(parts_, *own);
      const bool hurried = Stopped() || options_.point_budget;
      bound_ = std::min(bound_, hurried ? least : LowerBound(some.Narrow(job_), fixed, bound_));
    }
    return absl::OkStatus();
  }

  // Conventional layouts rank the promising counts. The best is searched in full if it is faster
  // than `conventional`, and is taken if it is then faster than `to_beat`.
  absl::Status SearchFewer(const Counts& counts, absl::Span<const FewerDevices> fewer, double work,
                           double to_beat, double conventional) {
    const bool fits = known_seconds_ < kInfinity;
    std::optional<PlannerResult> chosen;
    int left = fits ? kMostCountsTried : kMostCountsTriedToFit;
    for (const FewerDevices& each : fewer) {
      const double known = std::min({to_beat, known_seconds_, conventional});
      if (left == 0 || Stopped() ||
          kLeastOverhead * work / static_cast<double>(each.count) >= known) {
        break;
      }
      const std::optional<Counts> own = Reduced(counts, each.count);
      if (!own || !(each.rounder || (each.half && fits))) continue;
      const DeviceAllocation some = DeviceAllocation::Of(parts_, *own);
      if (LowerBound(some.Narrow(job_), options_.fixed) >= known) continue;
      --left;
      absl::StatusOr<PlannerResult> quick = Search(*own, true, conventional, false);
      if (!quick.ok()) {
        SW_RETURN_IF_ERROR(Note(quick.status()));
      } else if (FittingSeconds(quick->plan) < conventional) {
        conventional = FittingSeconds(quick->plan);
        chosen = *std::move(quick);
      } else if (each.half && !each.rounder) {
        left = std::min(left, 1);
      }
    }
    if (!chosen) return absl::OkStatus();
    if (!options_.quick && !Stopped()) {
      absl::StatusOr<PlannerResult> full =
          Search(chosen->allocation->devices, false, std::min(to_beat, known_seconds_), false);
      SW_RETURN_IF_ERROR(Note(full.status()));
      if (full.ok() && chosen->plan.Beats(full->plan)) full->plan = std::move(chosen->plan);
      if (full.ok()) chosen = *std::move(full);
    }
    if (FittingSeconds(chosen->plan) >= to_beat || !Displaces(chosen->plan)) {
      return absl::OkStatus();
    }
    // An expert would leave those devices idle too.
    Merge(*chosen, baselines_);
    Offer(*std::move(chosen));
    return absl::OkStatus();
  }

  // Keeps a reason for which some devices have no plan; any other failure is returned.
  absl::Status Note(const absl::Status& status) {
    if (absl::IsInvalidArgument(status)) refusal_.Update(status);
    return absl::IsInvalidArgument(status) || absl::IsCancelled(status) ? absl::OkStatus() : status;
  }

  void Offer(PlannerResult result) {
    floor_ = std::min(floor_, result.floor_seconds);
    if (!Displaces(result.plan)) {
      best_->layouts_evaluated += result.layouts_evaluated;
      best_->layouts_pruned += result.layouts_pruned;
      return;
    }
    known_seconds_ = FittingSeconds(result.plan);
    best_ = std::move(result);
  }

  // Each family keeps its best.
  static void Merge(const PlannerResult& result, NamedBaselines& baselines) {
    for (const Baseline& each : result.baselines) {
      const auto same =
          std::ranges::find(baselines, each.name, [](const auto& b) { return b.first.name; });
      if (same == baselines.end()) {
        baselines.emplace_back(each, result.allocation->devices);
      } else if (each.evaluated->Beats(*same->first.evaluated)) {
        *same = {each, result.allocation->devices};
      }
    }
  }

  PlannerResult Finished(PlannerResult result, const NamedBaselines& baselines) const {
    auto allocation = std::make_shared<DeviceAllocation>(*result.allocation);
    result.baselines.clear();
    for (const auto& [baseline, counts] : baselines) {
      result.baselines.push_back(baseline);
      const bool whole = parts_.size() == 1 && counts == DevicesByPart(parts_);
      allocation->baseline_devices.push_back(whole ? Counts() : counts);
    }
    result.allocation = std::move(allocation);
    result.floor_seconds = shared_ && (parts_.size() > 1 || devices_.grouped)
                               ? shared_->product_seconds
                               : std::min(floor_, result.floor_seconds);
    const double seconds = FittingSeconds(result.plan);
    const double bound = std::min({result.lower_bound_seconds, bound_, open_bound_, seconds});
    result.lower_bound_seconds = bound;
    if (seconds == kInfinity) {
      result.status = bound == kInfinity ? PlanStatus::kInfeasible : PlanStatus::kUnknown;
    } else {
      const bool near = bound >= seconds * (1 - std::max(options_.gap, solver::kOptimalGap));
      result.status = near ? PlanStatus::kOptimal : PlanStatus::kFeasible;
    }
    return result;
  }

  const Job& job_;
  ClusterParts parts_;
  const PlannerOptions& options_;
  DeviceChoices devices_;
  bool may_idle_ = false;
  std::optional<PlannerResult> best_;
  double known_seconds_ = kInfinity;  // What another plan must beat.
  NamedBaselines baselines_;
  std::optional<SharedBound> shared_;  // If plans may have groups, or the cluster is mixed.
  // On the alternatives that have been dealt with, and on all the others.
  double bound_ = kInfinity, open_bound_ = kInfinity;
  double floor_ = kInfinity;
  absl::Status refusal_;
};

}  // namespace

absl::StatusOr<PlannerResult> FindAllocatedPlan(const Job& job, ClusterParts parts,
                                                const PlannerOptions& options) {
  SW_ASSIGN_OR_RETURN(DeviceChoices devices, At("--fix " + Quote(options.fixed.ToString()),
                                                DeviceChoices::From(parts, options.fixed)));
  return Allocator(job, parts, options, std::move(devices)).Run();
}

absl::StatusOr<AllocatedPlan> EvaluateGroupedLayout(const Job& job, ClusterParts parts,
                                                    const Choices& given, int threads) {
  SW_ASSIGN_OR_RETURN(const DeviceChoices devices, DeviceChoices::From(parts, given));
  const LayoutSpec defaults = given.OrDefaults();
  Choices fixed = Choices{.tp = 1,
                          .vpp = defaults.vpp,
                          .cp = 1,
                          .ep = 1,
                          .sp = 0,
                          .zero = 0,
                          .recompute = 0,
                          .schedule = 0,
                          .groups = static_cast<int64_t>(Grouping::kStages)}
                      .With(given);
  fixed.by_group.resize(devices.ranges.size());
  for (Choices& own : fixed.by_group) {
    if (!given.pp && !own.pp) own.pp = 1;
  }
  GroupSearchOptions search = GroupOptionsFor(fixed, devices);
  search.exact = true;
  search.reverses = false;
  search.threads = threads;
  SW_ASSIGN_OR_RETURN(std::optional<AllocatedPlan> found, SearchGroups(job, parts, search));
  if (!found) return NoGroupedLayout();
  return *std::move(found);
}

}  // namespace shardwright
