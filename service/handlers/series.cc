#include <algorithm>
#include <cmath>
#include <map>

#include "base/status.h"
#include "formats/proto/cluster.h"
#include "formats/proto/job.h"
#include "formats/proto/plan.h"
#include "formats/proto/units.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "service/handlers/trainers.h"
#include "strategy/allocation/allocation.h"
#include "strategy/space/workload.h"

namespace shardwright {
namespace {

// Up to this many node counts are all tried in looking for the fewest; more are bisected.
constexpr int64_t kMostScanned = 16;
// Enough for the most promising meshes, or all of a small job; and for a point that starts from
// another, the mesh of its best layout.
constexpr double kPointBudget = 1.5e9, kFollowingPointBudget = 5e8;

class Series {
 public:
  Series(const v1::PlanRequest& request, const CallLimits& limits)
      : request_(request), limits_(limits) {}

  // The request's own job.
  absl::StatusOr<const PreparedJob*> Prepare() {
    SW_RETURN_IF_ERROR(CheckUniform(request_.cluster(), "a series of searches"));
    SW_ASSIGN_OR_RETURN(SearchSettings settings,
                        SearchSettings::Of(request_.search(), request_.options()));
    search_ = std::move(settings.search);
    options_ = std::move(settings.job);
    SW_ASSIGN_OR_RETURN(own_, JobFromProto(request_.graph(), request_.cluster(), options_));
    return &own_;
  }

  void LimitMemory(int64_t bytes) {
    options_.clear_reserve_bytes();
    options_.set_memory_limit_bytes(std::max<int64_t>(bytes, 1));
  }

  template <typename Response>
  void Describe(Response& response) const {
    response.set_model_name(own_.model.graph.name);
    AddWarnings(warnings_, response);
  }
  void Warn(const std::string& warning) {
    if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(warning);
  }

  bool host_fits() const { return host_fits_; }  // For the last search's plan.

  bool Stopped() {
    const bool stopped = limits_.OutOfTime();
    if (stopped) Warn(kShortSeriesWarning);
    return stopped;
  }

  // Nothing if it was cancelled before it had a plan. It starts from any `seeds`, and replaces them
  // with its own. A plan of `known_seconds` is known to fit.
  absl::StatusOr<std::optional<v1::PlanPoint>> Search(const v1::Cluster& cluster,
                                                      std::vector<LayoutSpec>& seeds,
                                                      double known_seconds = kInfinity) {
    const auto job = std::make_shared<PreparedJob>();
    SW_ASSIGN_OR_RETURN(*job, JobFromProto(request_.graph(), cluster, options_, &own_));
    const absl::StatusOr<PlannerResult> result = SearchPrepared(
        job, search_, limits_,
        {seeds.empty() ? kPointBudget : kFollowingPointBudget, seeds, known_seconds});
    if (Stopped() && absl::IsCancelled(result.status())) return std::nullopt;
    SW_RETURN_IF_ERROR(result.status());
    for (const std::string& warning : WarningsOf(job->job())) Warn(warning);
    for (const std::string& warning : WarningsOf(result->caveats)) Warn(warning);
    seeds = result->seeds;
    const EvaluatedSharding& plan = result->plan;
    // A frontier's smallest plan is shown too, if its host can hold it.
    host_fits_ = plan.evaluation.host_bytes <= job->cluster.device.host_memory_bytes;
    if (plan.evaluation.fits || (options_.memory_limit_bytes() == 1 && host_fits_)) {
      WarnOfUnshown(*job, *result);
    }
    const Staging& staging = plan.sharding.staging;
    v1::PlanPoint point;
    point.set_devices(job->cluster.devices());
    point.set_nodes(job->cluster.devices() / job->cluster.levels[0].size);
    point.set_fits(plan.evaluation.fits);
    *point.mutable_cost() = CostToProto(job->job(), plan);
    AddUnits(*job, options_, *point.mutable_cost());
    *point.mutable_parallelism() = ParallelismOf(plan);
    point.set_expected_error(ExpectedError(job->cluster, staging, point.cost()));
    if (!result->allocation->groups.empty()) point.mutable_parallelism()->set_approximate(true);
    *point.mutable_mesh() = WholeMeshToProto(plan.sharding);
    point.set_pp(staging.pipeline.ranks);
    point.set_vpp(staging.pipeline.chunks);
    point.set_micro_batches(plan.model->micro_batches);
    point.set_recomputed_blocks(staging.RecomputedBlocks());
    return point;
  }

 private:
  // As a plan would state it. Only the request's own job has the record of its calibration.
  double ExpectedError(const Cluster& cluster, const Staging& staging, const v1::Cost& cost) const {
    v1::Plan plan;
    *plan.mutable_cost() = cost;
    for (const BlockOffload& offload : staging.offload) {
      v1::Block& block = *plan.add_blocks();
      block.set_offloaded_activations(offload.activations);
      block.set_offloaded_optimizer(offload.optimizer);
      block.set_offloaded_parameters(offload.parameters);
    }
    return AccuracyToProto(own_, cluster, plan).expected_error();
  }

  // What a plan chose that its point has no column for.
  void WarnOfUnshown(const PreparedJob& job, const PlannerResult& result) {
    if (result.plan.evaluation.host_bytes > 0 && !job.job().execution().FixesOffload()) {
      Warn("some of these plans offload to the host; --fix offload=none plans without that");
    }
    if (result.allocation->devices[0] < job.cluster.devices()) {
      Warn("some of these plans leave devices idle; --fix devices=all uses every one");
    }
    if (!result.allocation->groups.empty()) {
      Warn("some of these plans have groups with their own meshes, of which one is shown");
    }
  }

  const v1::PlanRequest& request_;
  const CallLimits& limits_;
  v1::SearchOptions search_;
  v1::JobOptions options_;
  PreparedJob own_;
  Warnings warnings_;
  bool host_fits_ = false;
};

int64_t Peak(const v1::PlanPoint& point) { return point.cost().peak_memory_bytes(); }

// Fills the levels above the node from the inside. Nothing if the nodes do not fill whole blocks.
std::optional<v1::Cluster> WithNodes(v1::Cluster cluster, int64_t nodes) {
  if (cluster.levels_size() == 1 && nodes > 1) cluster.add_levels();
  for (int i = 1; i < cluster.levels_size(); ++i) {
    v1::Level& level = *cluster.mutable_levels(i);
    if (nodes <= level.size() || i + 1 == cluster.levels_size()) level.set_size(nodes);
    if (nodes % level.size() != 0) return std::nullopt;
    nodes /= level.size();
  }
  return cluster;
}

class Scaler {
 public:
  Scaler(const v1::Cluster& cluster, Series& series) : cluster_(cluster), series_(series) {}

  // A count on which the fixed choices cannot hold is left out, with a warning.
  absl::StatusOr<bool> Fits(int64_t nodes) {
    if (const auto known = points_.find(nodes); known != points_.end()) return known->second.fits();
    const std::optional<v1::Cluster> cluster = WithNodes(cluster_, nodes);
    if (!cluster || series_.Stopped()) return false;
    std::vector<LayoutSpec> seeds;
    const absl::StatusOr<std::optional<v1::PlanPoint>> point = series_.Search(*cluster, seeds);
    if (point.ok()) return point->has_value() && (points_[nodes] = **point).fits();
    if (!absl::IsInvalidArgument(point.status())) return point.status();
    refusal_.Update(point.status());
    series_.Warn(DescribeSkippedNodes(nodes, point.status()));
    return false;
  }

  // None of fewer than `least` can fit.
  absl::Status FindFewest(int64_t least) {
    const auto fitting =
        std::ranges::find_if(points_, [](const auto& p) { return p.second.fits(); });
    if (fitting == points_.end()) return absl::OkStatus();
    std::vector<int64_t> counts;
    for (int64_t nodes = least; nodes < fitting->first; ++nodes) {
      if (WithNodes(cluster_, nodes)) counts.push_back(nodes);
    }
    int64_t low = 0;
    int64_t high = std::ssize(counts);
    if (high > kMostScanned) series_.Warn(kBisectionWarning);
    while (low < high) {
      const int64_t tried = std::ssize(counts) > kMostScanned ? (low + high) / 2 : low;
      SW_ASSIGN_OR_RETURN(const bool fits, Fits(counts[tried]));
      (fits ? high : low) = fits ? tried : tried + 1;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ScalingResponse> Finish() const {
    if (points_.empty() && !refusal_.ok()) return refusal_;
    v1::ScalingResponse response;
    for (const auto& [nodes, point] : points_) {
      *response.add_points() = point;
      if (point.fits() && !response.has_fewest_nodes()) response.set_fewest_nodes(nodes);
    }
    series_.Describe(response);
    return response;
  }

 private:
  const v1::Cluster& cluster_;
  Series& series_;
  std::map<int64_t, v1::PlanPoint> points_;
  absl::Status refusal_;
};

}  // namespace

absl::StatusOr<v1::FrontierResponse> LocalApi::Frontier(const v1::FrontierRequest& request) {
  const int count = request.points() == 0 ? kDefaultFrontierPoints : request.points();
  if (count < 2 || count > kMaxSeriesPoints) {
    return BadInput("--points is ", count, "; give from 2 to ", kMaxSeriesPoints);
  }
  Series series(request.request(), limits_);
  SW_RETURN_IF_ERROR(series.Prepare().status());
  const v1::Cluster& cluster = request.request().cluster();
  std::vector<LayoutSpec> seeds, none;
  std::vector<v1::PlanPoint> points;
  SW_ASSIGN_OR_RETURN(const std::optional<v1::PlanPoint> fastest, series.Search(cluster, seeds));
  if (fastest) points.push_back(*fastest);
  if (fastest && fastest->fits() && !series.Stopped()) {
    series.LimitMemory(1);
    SW_ASSIGN_OR_RETURN(const std::optional<v1::PlanPoint> smallest, series.Search(cluster, none));
    const double slowest =
        smallest && series.host_fits() ? smallest->cost().step_seconds() : kInfinity;
    // The limits left share the way down to the least memory in equal ratios.
    for (int left = count - 1; left > 0 && smallest && !series.Stopped(); --left) {
      if (Peak(points.back()) <= Peak(*smallest)) break;
      const auto last = static_cast<double>(Peak(points.back()));
      const double ratio = static_cast<double>(Peak(*smallest)) / last;
      const int64_t limit =
          std::max(Peak(*smallest), SaturatingCast(last * std::pow(ratio, 1.0 / left)));
      series.LimitMemory(limit);
      SW_ASSIGN_OR_RETURN(std::optional<v1::PlanPoint> point,
                          series.Search(cluster, seeds, left == 1 ? slowest : kInfinity));
      if (!point || (!point->fits() && slowest == kInfinity)) break;
      if (!point->fits() || point->cost().step_seconds() > slowest) {
        point = smallest;
        point->set_fits(true);
        point->mutable_cost()->set_memory_limit_bytes(limit);
      }
      std::erase_if(points, [&](const v1::PlanPoint& larger) {
        return larger.cost().step_seconds() >= point->cost().step_seconds();
      });
      points.push_back(*point);
    }
  }
  v1::FrontierResponse response;
  response.mutable_points()->Add(points.begin(), points.end());
  series.Describe(response);
  return response;
}

absl::StatusOr<v1::ScalingResponse> LocalApi::Scaling(const v1::ScalingRequest& request) {
  const v1::PlanRequest& given = request.request();
  if (!given.search().mesh_sizes().empty()) return BadInput("a mesh suits only one node count");
  if (request.nodes_size() > kMaxSeriesPoints) {
    return BadInput("--nodes has ", request.nodes_size(), " counts; the limit is ",
                    kMaxSeriesPoints);
  }
  Series series(given, limits_);
  SW_ASSIGN_OR_RETURN(const PreparedJob* const prepared, series.Prepare());
  const int64_t size = prepared->cluster.levels[0].size;
  const int64_t all = prepared->cluster.devices() / size;
  std::vector<int64_t> counts(request.nodes().begin(), request.nodes().end());
  for (const int64_t nodes : counts) {
    if (nodes < 1 || nodes > kMaxDevices / size || !WithNodes(given.cluster(), nodes)) {
      return BadInput("--nodes has ", nodes, "; give counts from 1 to ", kMaxDevices / size,
                      " that fill whole blocks of the cluster's levels");
    }
  }
  const double share = Workload(prepared->job()).FloorShare();
  const int64_t least =
      std::max<int64_t>(SaturatingCast(std::ceil(share * static_cast<double>(all))), 1);
  if (counts.empty()) {
    for (int64_t nodes = 1; nodes < all; nodes *= 2) {
      if (nodes >= least) counts.push_back(nodes);
    }
    counts.push_back(all);
  }
  Scaler scaler(given.cluster(), series);
  for (const int64_t nodes : counts) SW_RETURN_IF_ERROR(scaler.Fits(nodes).status());
  if (request.nodes().empty()) SW_RETURN_IF_ERROR(scaler.FindFewest(least));
  return scaler.Finish();
}

}  // namespace shardwright
