#include "formats/convert/accuracy.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "costmodel/fitted.h"

namespace shardwright {
namespace {

// Fewer distinct jobs than this say little of others.
constexpr int kFewestJobs = 4;
// The assumed error counts as much as so many public runs.
constexpr double kAssumedRuns = 1;
// In doublings: how far from the runs their error counts for half.
constexpr double kHalfDistance = 2;
// In doublings: how far beyond a runtime's runs the assumed error is half way to 100%.
constexpr double kFarDistance = 6;
// A figure that was overridden takes a job this many times as far as a quantity would.
constexpr double kOverrideWeight = 2;
// In doublings, for a figure that is set to or from 0, a device that was never timed, or inference.
constexpr double kUnlikeDistance = 1;
// In doublings, for a model with operators whose cost is unknown.
constexpr double kUnknownDistance = 4;
// Less than this is rounding.
constexpr double kNoDistance = 0.02;

// What some runs say of a job.
struct KnownError {
  double error = 0;
  double weight = 0;  // For a job just like them.
  Distance distance;
  std::string basis;
};

// Those that make sense: a file may have been edited.
std::vector<Range> RangesOf(const v1::Calibration::Fit& fit) {
  std::vector<Range> ranges;
  for (const v1::Calibration::Range& range : fit.ranges()) {
    if (range.least() <= 0 || !std::isfinite(range.least() + range.most()) ||
        range.most() < range.least()) {
      continue;
    }
    ranges.push_back({range.quantity(), range.least(), range.most()});
  }
  return ranges;
}

// `own` against what was measured: the calibration's figures, and for the rest those of `usual`.
template <typename Own>
void AddOverrides(const Own& own, const Own& usual, std::string_view owner,
                  const v1::Calibration& calibration, Distance& distance) {
  const auto add = [&](double doublings, std::string_view field) {
    distance.Add(kOverrideWeight * doublings, absl::StrCat(owner, " ", field, " changed"));
  };
  for (const Figure<Own>& figure : FiguresOf<Own>()) {
    if (figure.field == "memory_gib") continue;
    double measured = usual.*figure.member;
    for (const v1::Calibration::Figure& fitted : calibration.figures()) {
      if (fitted.owner() == owner && fitted.field() == figure.field) {
        measured = fitted.value() * figure.unit;
      }
    }
    const double given = own.*figure.member;
    if (given == measured) continue;
    add(given > 0 && measured > 0 ? std::abs(std::log2(given / measured)) : kUnlikeDistance,
        figure.field);
  }
  for (const Fact<Own>& fact : FactsOf<Own>()) {
    if (own.*fact.member != usual.*fact.member) add(kUnlikeDistance, fact.field);
  }
}

Distance Overrides(const Cluster& cluster, const Cluster& usual,
                   const v1::Calibration& calibration) {
  Distance distance;
  AddOverrides(cluster.device, usual.device, "device", calibration, distance);
  AddOverrides(cluster.runtime, usual.runtime, cluster.runtime.name, calibration, distance);
  for (size_t i = 0; i < std::min<size_t>(cluster.levels.size(), 2); ++i) {
    if (cluster.levels[i].size == 1) continue;
    AddOverrides(cluster.levels[i].link, usual.levels[i].link, i == 0 ? "node" : "network",
                 calibration, distance);
  }
  return distance;
}

// From the profiles under which the public runs were scored. Those ran on networks of many speeds,
// so a network's bandwidth is no override.
Distance FromProfiles(const Model& model, const Cluster& cluster,
                      const v1::Calibration& calibration) {
  Cluster usual = cluster;
  usual.runtime = FindRuntime(cluster.runtime.name).value_or(cluster.runtime);
  if (!model.training) usual.runtime = usual.runtime.ForInference();
  const absl::StatusOr<KnownDevice> known = FindDevice(cluster.device.name);
  if (known.ok()) {
    usual.device = known->device;
    for (size_t i = 0; i < usual.levels.size(); ++i) {
      usual.levels[i].link = i == 0 ? known->node : known->network;
      if (i > 0) usual.levels[i].link.bytes_per_second = cluster.levels[i].link.bytes_per_second;
    }
  }
  Distance distance = Overrides(cluster, usual, calibration);
  if (!known.ok() || !known->measured) distance.Add(kUnlikeDistance, "a device that was not timed");
  if (!model.training) distance.Add(kUnlikeDistance, "inference");
  const auto is_control_flow = [](const Op& op) { return op.type == "control_flow"; };
  if (!model.unknown_types.empty() || std::ranges::any_of(model.graph.ops, is_control_flow)) {
    distance.Add(kUnknownDistance, "operators whose cost is unknown");
  }
  return distance;
}

// The runs of the runtime on any device, to which its factors were fitted; or else all runs.
std::vector<Range> RangesOfRuntime(std::string_view runtime) {
  const bool any = std::ranges::count(MeasuredErrors(), runtime, &MeasuredError::runtime) > 0;
  v1::Calibration::Fit all;
  for (const MeasuredError& each : MeasuredErrors()) {
    if (!any || each.runtime == runtime) Cover(each.ranges, all);
  }
  return RangesOf(all);
}

// A runtime that does well on one device says nothing of another runtime there, or of itself
// elsewhere, so this starts from the worst. The row without names is the error before any fit.
KnownError Assumed(const std::vector<Range>& job, std::string_view runtime, Distance distance) {
  const double worst = std::ranges::max_element(MeasuredErrors(), {}, &MeasuredError::error)->error;
  distance.AddOutside(job, RangesOfRuntime(runtime));
  const double growth = 1 - std::exp2(-distance.total / kFarDistance);
  return {worst + (1 - worst) * growth, 1, std::move(distance)};
}

KnownError Published(const std::vector<Range>& job, const Cluster& cluster, Distance distance) {
  for (const MeasuredError& each : MeasuredErrors()) {
    if (each.runtime != cluster.runtime.name || each.profile != cluster.device.profile) continue;
    distance.AddOutside(job, each.ranges);
    return {each.error, each.steps / (each.steps + kAssumedRuns), std::move(distance),
            absl::StrCat(each.steps, " real steps of ", each.runtime, " on ", each.profile,
                         " that were not fitted")};
  }
  return {};
}

KnownError Calibrated(std::vector<Range> job, double seconds, const Cluster& cluster,
                      const v1::Calibration& calibration, const v1::Calibration::Fit& fit) {
  std::vector<Range> ranges = RangesOf(fit);
  // All that 0.1.0 recorded of its steps is how long they took.
  if (ranges.empty() && !calibration.steps().empty() && seconds > 0) {
    const auto [least, most] =
        std::ranges::minmax(calibration.steps(), {}, &v1::Calibration::Step::measured_seconds);
    if (least.measured_seconds() > 0) {
      ranges.push_back({"step time", least.measured_seconds(), most.measured_seconds()});
    }
    job.push_back({"step time", seconds, seconds});
  }
  // The figures that were not fitted were as they are when the steps were.
  Distance distance = Overrides(cluster, cluster, calibration);
  distance.AddOutside(job, ranges);
  return {fit.expected_error(), 1, std::move(distance),
          absl::StrCat("the ", fit.timings(), " steps that the cluster was calibrated on")};
}

v1::Accuracy Stated(double error, bool measured, std::string basis, const Distance& distance) {
  if (distance.total > kNoDistance) absl::StrAppend(&basis, "; more for ", distance.main_reason);
  v1::Accuracy accuracy;
  accuracy.set_expected_error(error);
  accuracy.set_measured(measured);
  accuracy.set_basis(basis);
  return accuracy;
}

v1::Accuracy Weighed(const KnownError& runs, const KnownError& assumed) {
  const double distance = runs.distance.total > kNoDistance ? runs.distance.total : 0;
  const double weight = runs.weight * std::exp2(-distance / kHalfDistance);
  const double error = runs.error + (1 - weight) * std::max(assumed.error - runs.error, 0.0);
  const bool measured = weight > 0.5;
  return Stated(error, measured,
                absl::StrCat(measured ? "from " : "mostly assumed, with ", runs.basis),
                runs.distance);
}

}  // namespace

v1::Accuracy AccuracyOf(const Model& model, const Cluster& cluster,
                        const v1::Calibration& calibration, double seconds) {
  const v1::Calibration::Fit* here = nullptr;
  const v1::Calibration::Fit* elsewhere = nullptr;
  for (const v1::Calibration::Fit& fit : calibration.fits()) {
    // The subject of steps on another device names it.
    if (fit.runtime() == cluster.runtime.name) (fit.subject() == "steps" ? here : elsewhere) = &fit;
  }
  const std::vector<Range> job = QuantitiesOf(model, cluster, seconds);
  const Distance changed = FromProfiles(model, cluster, calibration);
  const KnownError assumed = Assumed(job, cluster.runtime.name, changed);
  const auto at_least = [](const v1::Calibration::Fit* fit, double error) {
    return fit == nullptr ? error : std::max(error, fit->expected_error());
  };
  const auto assume = [&](const v1::Calibration::Fit* fit, const auto&... why) {
    return Stated(at_least(fit, assumed.error), false, absl::StrCat("assumed, since ", why...),
                  assumed.distance);
  };
  if (!model.training) return assume(here, "no inference was measured");
  if (here != nullptr && here->timings() >= kFewestJobs) {
    return Weighed(Calibrated(job, seconds, cluster, calibration, *here), assumed);
  }
  const KnownError published = Published(job, cluster, changed);
  // Any fit has moved the runtime's figures from those that were scored.
  if (here != nullptr) {
    return Stated(at_least(here, Weighed(published, assumed).expected_error()), false,
                  absl::StrCat("assumed, since the cluster was calibrated on fewer than ",
                               kFewestJobs, " distinct jobs"),
                  {});
  }
  if (elsewhere != nullptr) {
    return assume(elsewhere, cluster.runtime.name, " was calibrated on other devices than ",
                  cluster.device.name);
  }
  if (published.weight == 0) {
    return assume(nullptr, "no step of ", cluster.runtime.name, " on ", cluster.device.name,
                  " was measured; `calibrate` measures it");
  }
  v1::Accuracy accuracy = Weighed(published, assumed);
  if (changed.total > kNoDistance) accuracy.set_measured(false);
  return accuracy;
}

void Cover(const std::vector<Range>& step, v1::Calibration::Fit& fit) {
  for (const Range& own : step) {
    auto& ranges = *fit.mutable_ranges();
    const auto found = std::ranges::find(ranges, own.quantity, &v1::Calibration::Range::quantity);
    const bool first = found == ranges.end();
    v1::Calibration::Range& range = first ? *ranges.Add() : *found;
    range.set_quantity(own.quantity);
    range.set_least(first ? own.least : std::min(range.least(), own.least));
    range.set_most(std::max(range.most(), own.most));
  }
}

}  // namespace shardwright
