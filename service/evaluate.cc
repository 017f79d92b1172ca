#include "service/evaluate.h"

#include "base/status.h"
#include "formats/convert/graph.h"
#include "formats/convert/plan.h"
#include "service/saved_plan.h"
#include "strategy/conventional.h"
#include "strategy/layout_check.h"

namespace shardwright {
namespace {

absl::StatusOr<PricedSharding> PriceListed(const Job& job, const std::string& text,
                                           Warnings& warnings) {
  const std::string place = "layout " + Quote(text);
  SW_ASSIGN_OR_RETURN(const Choices given, Choices::Parse(text, place));
  const Workload workload(job, given.attention == 1);
  SW_ASSIGN_OR_RETURN(const LayoutSpec spec, At(place, CompleteLayout(given, workload)));
  SW_ASSIGN_OR_RETURN(PricedSharding priced, PriceLayout(workload, spec));
  for (std::string& warning : WarnOfIdleDevices(*priced.model, priced.sharding)) {
    warnings.push_back(std::move(warning));
  }
  return priced;
}

}  // namespace

absl::StatusOr<v1::EvaluateResponse> EvaluateSubject(const v1::EvaluateRequest& request,
                                                     const CallLimits& limits) {
  if (!request.has_plan() && !request.has_layout()) {
    return BadInput("give a plan or a layout to evaluate");
  }
  SW_ASSIGN_OR_RETURN(v1::JobOptions options,
                      WithRuntimeOf(request.layout(), "layout " + Quote(request.layout()),
                                    WithDefaultsOf(request.plan(), request.options())));
  Warnings upgrades;
  if (request.options().dtype().empty()) ReplaceFp8(options, upgrades);
  SW_ASSIGN_OR_RETURN(PreparedJob prepared,
                      PreparedJob::From(request.graph(), request.cluster(), options));
  prepared.warnings.insert(prepared.warnings.end(), upgrades.begin(), upgrades.end());
  const Job job = prepared.job();
  SW_ASSIGN_OR_RETURN(const PricedSharding priced,
                      request.has_plan() ? At("plan", PriceSaved(job, request.plan()))
                                         : PriceListed(job, request.layout(), prepared.warnings));
  std::vector<Baseline> baselines;
  if (request.has_plan() || request.baselines()) {
    ThreadPool pool(limits.threads);
    const Workload workload(job);
    const auto stop = [&] { return limits.OutOfTime(); };
    SW_ASSIGN_OR_RETURN(const Sweep sweep, SweepLayouts(workload, {.should_stop = stop}, pool));
    SW_ASSIGN_OR_RETURN(baselines, PriceBaselines(workload, sweep, std::nullopt, pool, stop));
    if (sweep.unreached > 0) prepared.warnings.push_back(sweep.Caveat());
  }
  v1::EvaluateResponse response;
  *response.mutable_plan() = PlanToProto(job, priced, baselines);
  prepared.Describe(request.graph(), options, *response.mutable_plan());
  return response;
}

}  // namespace shardwright
