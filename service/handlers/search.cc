#include "service/handlers/search.h"

#include <numeric>

#include "base/status.h"
#include "formats/export/iopddl/write.h"
#include "formats/proto/allocation.h"
#include "formats/proto/plan.h"
#include "formats/text/warnings.h"
#include "service/handlers/local_api.h"
#include "service/handlers/search_thread.h"
#include "service/handlers/trainers.h"
#include "strategy/solver/lowering.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;

// After writing out a plan so far, the search goes on for this many times as long as that took.
constexpr int kSearchingPerReport = 30;
// Writing a plan out takes about this many times as long as preparing its model. The search of a
// large one ends early, so that no more than kLateWriting of that falls after the time limit.
constexpr int kWritingPerPreparing = 1, kJsonPerPreparing = 4;
constexpr std::chrono::milliseconds kLateWriting{300};

// The devices that a mesh should have: with a pipeline, it may leave out that axis.
int64_t StageOrAll(const std::vector<int64_t>& sizes, int64_t devices, int64_t pp) {
  const int64_t product = Elements({sizes.begin(), sizes.end()});
  return SaturatingProduct(product, pp) == devices ? product : devices;
}

absl::StatusOr<PlannerOptions> PlannerOptionsFor(const v1::SearchOptions& given, int64_t devices,
                                                 const CallLimits& limits) {
  PlannerOptions options{.pins = {given.pins().begin(), given.pins().end()},
                         .threads = limits.threads,
                         .seed = given.seed(),
                         .deadline = limits.deadline,
                         .cancelled = limits.cancelled,
                         .hurried = limits.hurried};
  options.full_sweep = given.full_sweep();
  if (!ParseTrainer(given.framework())) {
    SW_ASSIGN_OR_RETURN(options.framework, ParseFramework(given.framework()));
  }
  SW_ASSIGN_OR_RETURN(options.fixed,
                      Choices::Parse(given.fixed(), "--fix " + Quote(given.fixed())));
  if (given.has_gap()) options.gap = given.gap();
  if (given.mesh_sizes().empty()) return options;
  const std::vector<int64_t>& counts = options.fixed.devices;
  if (const int64_t used = std::reduce(counts.begin(), counts.end()); used > 0) devices = used;
  const std::vector<int64_t> sizes(given.mesh_sizes().begin(), given.mesh_sizes().end());
  SW_RETURN_IF_ERROR(CheckMesh(
      sizes, options.fixed.pp > 1 ? StageOrAll(sizes, devices, *options.fixed.pp) : devices));
  options.mesh = Mesh::Of(sizes);
  return options;
}

absl::StatusOr<std::string> ExportCostGraph(const CostGraph& graph, const std::string& model_name) {
  constexpr double kPicosecondsPerSecond = 1e12;
  constexpr double kLongestEntryBytes = 21;
  absl::StatusOr<solver::IntegerProblem> problem = solver::Lower(
      graph.problem, kPicosecondsPerSecond * graph.weight, kMaxProblemBytes / kLongestEntryBytes);
  const std::string mesh = graph.mesh.ToString();
  if (!problem.ok()) {
    return BadInput("on the mesh ", mesh,
                    " it is over the limit of 4 GiB; give a --mesh of fewer axes");
  }
  problem->name = absl::StrCat(model_name, " on the mesh ", mesh);
  return Gzip(WriteIopddl(*problem));
}

absl::StatusOr<std::string> ExportOnTime(std::optional<CostGraph> graph, const Model& model,
                                         const CallLimits& limits) {
  const auto out_of_time = [&] { return limits.OutOfTime(); };
  const absl::Status late = BadInput("the time ran out first; raise --time-limit");
  if (!graph) return out_of_time() ? late : BadInput("no mesh was searched");
  return WriteOnTime([graph = *std::move(graph),
                      name = model.graph.name] { return ExportCostGraph(graph, name); },
                     out_of_time)
      .value_or(late);
}

}  // namespace

absl::StatusOr<v1::PlanResponse> SearchPlan(const v1::PlanRequest& request,
                                            const CallLimits& limits,
                                            const Api::ProgressObserver& observer,
                                            const PlanObserver& on_best) {
  const Clock::time_point start = Clock::now();
  SW_ASSIGN_OR_RETURN(const SearchSettings settings,
                      SearchSettings::Of(request.search(), request.options()));
  const std::optional<Trainer> trainer = ParseTrainer(settings.search.framework());
  const auto shared = std::make_shared<PreparedJob>();
  SW_ASSIGN_OR_RETURN(*shared, JobFromProto(request.graph(), request.cluster(), settings.job));
  const PreparedJob& prepared = *shared;
  const Clock::duration preparing = Clock::now() - start;
  SW_ASSIGN_OR_RETURN(CallLimits own, limits.Within(request.search(), start));
  const int writing = kWritingPerPreparing + (limits.writes_json ? kJsonPerPreparing : 0);
  own.deadline -= std::max<Clock::duration>(preparing * writing - kLateWriting, {});
  SW_ASSIGN_OR_RETURN(PlannerOptions options,
                      PlannerOptionsFor(settings.search, prepared.cluster.devices(), own));
  options.keep_cost_graph = request.include_cost_graph();
  const auto write = [&](const PlannerResult& result) {
    v1::Plan plan;
    if (trainer) {
      plan = TrainerPlanToProto(prepared, request.graph(), settings, result);
    } else {
      plan = AllocatedPlanToProto(prepared.job(), prepared.Parts(), *result.allocation, result.plan,
                                  result.baselines);
      AddJob(prepared, request.graph(), settings.job, settings.search.fixed(), {}, plan);
    }
    AddSearch(result, plan);
    AddWarnings(WarningsOf(result.caveats), plan);
    v1::Search& search = *plan.mutable_search();
    search.set_fixed(options.fixed.ToString());
    search.set_framework(Keyword(settings.search.framework()));
    *search.mutable_pins() = request.search().pins();
    if (const std::vector<int64_t>& sizes = result.plan.sharding.mesh.sizes; options.mesh) {
      search.mutable_mesh_sizes()->Assign(sizes.begin(), sizes.end());
    }
    search.set_gap(options.gap);
    search.set_seed(options.seed);
    search.set_wall_seconds(std::chrono::duration<double>(Clock::now() - start).count());
    return plan;
  };
  double reported_seconds = kInfinity;
  Clock::time_point next_report = start;
  options.on_progress = [&](const Progress& reached) {
    limits.on_answer();
    const Clock::time_point now = Clock::now();
    if (on_best && reached.best_seconds < reported_seconds && now >= next_report) {
      PlannerResult best = reached.best();
      best.caveats.stopped = StopReason::kHurried;
      on_best(write(best));
      reported_seconds = reached.best_seconds;
      next_report = now + (Clock::now() - now) * kSearchingPerReport;
    }
    v1::PlanProgress progress;
    progress.set_meshes_done(reached.meshes_done);
    progress.set_mesh_count(reached.mesh_count);
    if (reached.best_seconds < kInfinity) progress.set_best_step_seconds(reached.best_seconds);
    observer(progress);
  };
  SW_ASSIGN_OR_RETURN(PlannerResult result, FindPlanOnTime(shared, options, trainer));

  v1::PlanResponse response;
  v1::Plan& plan = *response.mutable_plan() = write(result);
  if (!request.include_cost_graph()) return response;
  absl::StatusOr<std::string> text =
      ExportOnTime(std::move(result.cost_graph), prepared.model, own);
  if (text.ok()) {
    response.set_cost_graph(*std::move(text));
  } else {
    plan.add_warnings(At(kNoCostGraphWarning, text.status()).message());
  }
  return response;
}

absl::StatusOr<PlannerResult> SearchPrepared(std::shared_ptr<const PreparedJob> job,
                                             const v1::SearchOptions& options,
                                             const CallLimits& limits, SeriesPoint point) {
  SW_ASSIGN_OR_RETURN(const CallLimits own, limits.Within(options, Clock::now()));
  SW_ASSIGN_OR_RETURN(PlannerOptions planner,
                      PlannerOptionsFor(options, job->cluster.devices(), own));
  planner.point_budget = point.budget;
  planner.start = std::move(point.start);
  planner.known_seconds = point.known_seconds;
  planner.quick = point.quick;
  planner.on_progress = [&](const Progress&) { limits.on_answer(); };
  return FindPlanOnTime(std::move(job), planner, ParseTrainer(options.framework()));
}

absl::StatusOr<v1::PlanResponse> LocalApi::Plan(const v1::PlanRequest& request,
                                                const ProgressObserver& observer) {
  return SearchPlanAndTrainers(request, limits_, observer);
}

}  // namespace shardwright
