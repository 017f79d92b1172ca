#include "service/cli/verbs.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/interrupt.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/offers.h"
#include "formats/import/readers.h"
#include "formats/import/trainers/read.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/proto/units.h"
#include "formats/text/summaries.h"
#include "formats/text/units.h"
#include "service/api/protoset.h"
#include "service/batch/batch.h"
#include "service/cli/call.h"
#include "service/cli/compare.h"
#include "service/cli/progress.h"
#include "service/cli/requests.h"
#include "service/cli/time_limit.h"
#include "service/flags/options.h"

namespace shardwright {
namespace {

void ShowPlanProgress(const Arguments& arguments, const v1::PlanProgress& progress) {
  // From here on there is a plan to return. A server sends only one that fits.
  if (!arguments.server || progress.has_best_step_seconds()) CatchInterrupts();
  if (arguments.progress) {
    std::string line = ToJson(progress).value_or("{}");
    std::erase_if(line, absl::ascii_isspace);
    std::cerr << line << "\n";
    return;
  }
  ShowProgress(absl::StrCat(
      "searched ", progress.meshes_done(), " of ", progress.mesh_count(), " meshes; ",
      progress.has_best_step_seconds() ? "best step " + FormatSeconds(progress.best_step_seconds())
                                       : "nothing fits yet"));
}

absl::Status CheckOutputs(const Arguments& arguments) {
  if (const auto& other = arguments.plot ? arguments.plot : arguments.cost_graph;
      arguments.output && other) {
    std::error_code error;
    const auto resolve = [&](const std::string& path) {
      return std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
    };
    if (resolve(*arguments.output) == resolve(*other) && !error) {
      return BadInput("-o and ", arguments.plot ? "--plot" : "--cost-graph",
                      " name the same file; give two");
    }
  }
  // `evaluate` may write a plan over the one that it read.
  const std::string plan =
      arguments.verb != "evaluate" || arguments.request ? arguments.plan.value_or("") : "";
  std::vector<std::string> inputs = arguments.files;
  inputs.insert(inputs.end(), {arguments.model, ModelFile(arguments.model), arguments.cluster,
                               arguments.problem, plan, arguments.second.value_or(""),
                               arguments.frontier.value_or(""), arguments.scaling.value_or("")});
  inputs.push_back(arguments.comparison.value_or(""));
  for (const std::string& offer : arguments.clusters) inputs.push_back(ClusterOfOffer(offer));
  const std::string from = arguments.from.value_or("");
  inputs.push_back(from);
  // A pipe can be read only once.
  if (std::error_code error; std::filesystem::is_regular_file(from, error)) {
    for (const auto& [path, text] : FilesNamedBy(from)) inputs.push_back(path);
  }
  for (const auto& [flag, output] :
       {std::pair("-o ", arguments.output), std::pair("--cost-graph ", arguments.cost_graph),
        std::pair("--plot ", arguments.plot), std::pair("--request ", arguments.request)}) {
    for (const std::string& input : inputs) {
      if (std::error_code error; output && std::filesystem::equivalent(*output, input, error)) {
        return BadInput(flag, Quote(*output), " would overwrite an input; name another file");
      }
    }
    if (output) SW_RETURN_IF_ERROR(At(flag + Quote(*output), CheckWritable(*output)));
  }
  return absl::OkStatus();
}

absl::Status SaveCostGraph(const Arguments& arguments, const std::string& path,
                           const std::string& gzipped) {
  if (gzipped.empty()) return BadInput("it was not written; the warning above says why");
  ByteStream stream = StreamOf(gzipped);
  if (!absl::EndsWithIgnoreCase(path, ".gz")) stream = Gunzipped(std::move(stream));
  return WriteFileAtomically(path, FailingIfLate(arguments, std::move(stream)));
}

absl::StatusOr<ExitCode> Plan(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakePlanRequest(arguments));
  const Api::ProgressObserver observer = std::bind_front(ShowPlanProgress, std::cref(arguments));
  // The process runs one verb. Freeing these for a deep model would hold up its end.
  static const absl::NoDestructor kRequest(MakePlanRequest(arguments));
  static const absl::NoDestructor kResponse(Call(arguments, &Api::Plan, *kRequest, observer));
  SW_RETURN_IF_ERROR(kResponse->status());
  const v1::PlanResponse& response = **kResponse;
  const v1::Plan& plan = response.plan();
  const bool fits =
      plan.status() == v1::Plan::STATUS_OPTIMAL || plan.status() == v1::Plan::STATUS_FEASIBLE;
  SW_RETURN_IF_ERROR(
      Emit(arguments, plan, fits && !arguments.json ? SummarizePlan(plan) : "", /*save=*/fits)
          .status());
  if (!fits) std::cerr << "error: " << ExplainNoFit(plan);
  if (const auto& path = arguments.cost_graph; path && (fits || !response.cost_graph().empty())) {
    SW_RETURN_IF_ERROR(
        At(Printable(*path), SaveCostGraph(arguments, *path, response.cost_graph())));
  }
  return fits ? kExitDone : kExitNoFit;
}

absl::StatusOr<ExitCode> Solve(const Arguments& arguments) {
  v1::SolveOptions options;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, options));
  SW_ASSIGN_OR_RETURN(ByteStream problem, At(Printable(arguments.problem),
                                             OpenFile(arguments.problem, kMaxProblemBytes)));
  SW_ASSIGN_OR_RETURN(const std::unique_ptr<Api> api, OpenApi(arguments));
  const absl::StatusOr<v1::Solution> solution =
      api->Solve(std::move(problem), options, [](const v1::Solution& best) {
        CatchInterrupts();  // From here on there is an answer to return.
        std::cerr << DescribeProgress(best) << "\n";
      });
  if (!solution.ok()) return NameFiles(arguments, solution.status());
  const bool fits = solution->status() != v1::Solution::STATUS_INFEASIBLE;
  SW_RETURN_IF_ERROR(Emit(arguments, *solution, Summarize(*solution), /*save=*/fits).status());
  if (fits) return kExitDone;
  std::cerr << "error: nothing fits: the peak is " << Printable(solution->least_peak_usage())
            << " even with each node's least usage; raise usage_limit to that\n";
  return kExitNoFit;
}

absl::StatusOr<ExitCode> Evaluate(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeEvaluateRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::EvaluateResponse response,
                      Call(arguments, &Api::Evaluate, MakeEvaluateRequest(arguments)));
  return Emit(arguments, response.plan(), SummarizePlan(response.plan()));
}

absl::StatusOr<ExitCode> Calibrate(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeCalibrateRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::CalibrateResponse response,
                      Call(arguments, &Api::Calibrate, MakeCalibrateRequest(arguments)));
  Warn(response.cluster().calibration());
  return Emit(arguments, response.cluster(), SummarizeCalibration(response.cluster()));
}

absl::StatusOr<ExitCode> Export(const Arguments& arguments) {
  if (arguments.json && Keyword(arguments.format) == "summary") {
    return BadInput("a summary is not JSON; leave out --json, or use --format json");
  }
  if (arguments.json && Keyword(arguments.format) == "dot") {
    return BadInput("DOT is not JSON; leave out --json");
  }
  const bool binary = Keyword(arguments.format) == "onnx";
  if (binary && !arguments.output && (arguments.json || isatty(STDOUT_FILENO) != 0)) {
    return BadInput("an ONNX model is binary; give -o FILE");
  }
  SW_ASSIGN_OR_RETURN(v1::ExportResponse response,
                      Call(arguments, &Api::Export, MakeExportRequest(arguments)));
  Warn(response);
  if (!binary) return Print(response.text(), arguments.output, response.text());
  const std::string model = std::exchange(*response.mutable_onnx_model(), {});
  SW_ASSIGN_OR_RETURN(const std::string rest, arguments.json ? ToJson(response) : "");
  return Print(arguments.output ? rest : model, arguments.output, model);
}

absl::StatusOr<ExitCode> Report(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeReportRequest(arguments));
  if (!arguments.output && !arguments.json && isatty(STDOUT_FILENO) != 0) {
    return BadInput("a report is a web page; give -o FILE.html");
  }
  SW_ASSIGN_OR_RETURN(v1::ReportResponse response,
                      Call(arguments, &Api::Report, MakeReportRequest(arguments)));
  Warn(response);
  const std::string page = response.html();
  if (arguments.output) response.clear_html();
  SW_ASSIGN_OR_RETURN(const std::string shown, arguments.json ? ToJson(response) : response.html());
  return Print(shown, arguments.output, page);
}

absl::StatusOr<ExitCode> Explain(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeExplainRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::ExplainResponse response,
                      Call(arguments, &Api::Explain, MakeExplainRequest(arguments)));
  return Emit(arguments, response.explanation(), response.summary());
}

absl::StatusOr<ExitCode> Diff(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeDiffRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::DiffResponse response,
                      Call(arguments, &Api::Diff, MakeDiffRequest(arguments)));
  return Emit(arguments, response.difference(), response.summary());
}

absl::StatusOr<ExitCode> Operator(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeOperatorRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::DescribeOperatorResponse response,
                      Call(arguments, &Api::DescribeOperator, MakeOperatorRequest(arguments)));
  return Emit(arguments, response.description(), Summarize(response.description()));
}

template <typename Response>
absl::StatusOr<ExitCode> List(const Arguments& arguments,
                              const absl::StatusOr<Response>& response) {
  SW_RETURN_IF_ERROR(response.status());
  return Emit(arguments, *response, Summarize(*response));
}

template <typename Request, typename Response>
absl::StatusOr<ExitCode> Series(const Arguments& arguments,
                                absl::StatusOr<Response> (Api::*method)(const Request&),
                                const absl::StatusOr<Request>& request) {
  if (arguments.request) return SaveRequest(*arguments.request, request);
  SW_ASSIGN_OR_RETURN(const Response response, Call(arguments, method, request));
  const bool fits = std::ranges::any_of(response.points(), &v1::PlanPoint::fits);
  const std::string summary =
      DescribeUnits(response, request->request().options()) + Summarize(response);
  SW_RETURN_IF_ERROR(Emit(arguments, response, summary, /*save=*/fits).status());
  if (fits) return kExitDone;
  std::cerr << "error: found no plan that fits; `shardwright plan` says what would help\n";
  return kExitNoFit;
}

// For the Python package, which must know them to capture a module. 0 for one that is not given.
absl::StatusOr<ExitCode> ReadSizes(const Arguments& arguments) {
  v1::JobOptions options;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, options));
  SW_ASSIGN_OR_RETURN(const int64_t batch, BatchOf(options));
  return Print(absl::StrCat(batch, " ", options.seq(), "\n"), {}, "");
}

absl::Status CheckClientFlags(const Arguments& a) {
  if (a.server || a.verb == "serve" ||
      !(a.timeout || a.retries || a.tls || a.tls_ca || a.tls_cert || a.tls_key ||
        a.tls_server_name || a.token_file || a.allow_plaintext_token)) {
    return absl::OkStatus();
  }
  return BadInput("--timeout, --retries and the flags for TLS and tokens need --server",
                  a.timeout ? "; --time-limit ends a local search" : "");
}

absl::StatusOr<ExitCode> Dispatch(const Arguments& arguments) {
  SW_RETURN_IF_ERROR(CheckClientFlags(arguments));
  SW_RETURN_IF_ERROR(CheckOutputs(arguments));
  if (arguments.verb == "solve") return Solve(arguments);
  if (arguments.verb == "batch") return RunBatch(arguments);
  if (arguments.verb == "plan") return Plan(arguments);
  if (arguments.verb == "evaluate") return Evaluate(arguments);
  if (arguments.verb == "compare") return RunCompare(arguments);
  if (arguments.verb == "calibrate") return Calibrate(arguments);
  if (arguments.verb == "export") return Export(arguments);
  if (arguments.verb == "report") return Report(arguments);
  if (arguments.verb == "explain") return Explain(arguments);
  if (arguments.verb == "diff") return Diff(arguments);
  if (arguments.verb == "operator") return Operator(arguments);
  if (arguments.verb == "protoset") {
    return Print(Protoset(*v1::PlanRequest::descriptor()->file()).SerializeAsString(), {}, "");
  }
  if (arguments.verb == "frontier") {
    return Series(arguments, &Api::Frontier, MakeFrontierRequest(arguments));
  }
  if (arguments.verb == "scaling") {
    return Series(arguments, &Api::Scaling, MakeScalingRequest(arguments));
  }
  if (arguments.verb == "inspect") {
    if (arguments.request) return SaveRequest(*arguments.request, MakeInspectRequest(arguments));
    return List(arguments, Call(arguments, &Api::Inspect, MakeInspectRequest(arguments)));
  }
  if (arguments.verb == "ops") {
    return List(arguments, Call(arguments, &Api::ListOps, {v1::ListOpsRequest()}));
  }
  if (arguments.verb == "devices") {
    return List(arguments, Call(arguments, &Api::ListDevices, {v1::ListDevicesRequest()}));
  }
  if (arguments.verb == "read-sizes") return ReadSizes(arguments);
  if (arguments.verb == "strategies") {
    return List(arguments, Call(arguments, &Api::ListStrategies, MakeStrategiesRequest(arguments)));
  }
  return Serve(arguments);
}

}  // namespace

ExitCode RunVerb(const Arguments& arguments) {
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails as one to a full disk does.
  const absl::StatusOr<ExitCode> code = Dispatch(arguments);
  if (code.ok()) return *code;
  const bool bad_input = absl::IsInvalidArgument(code.status());
  const bool server = absl::IsUnavailable(code.status());
  std::cerr << (bad_input || server || absl::IsDataLoss(code.status()) ? "error: "
                                                                       : "internal error: ")
            << Printable(code.status().message()) << "\n";
  if (bad_input) return kExitBadInput;
  return server ? kExitServer : kExitInternal;
}

}  // namespace shardwright
