#include "service/cli/compare.h"

#include <algorithm>

#include "formats/import/offers.h"
#include "formats/report/cost_plot.h"
#include "formats/text/summaries.h"
#include "service/cli/call.h"
#include "service/cli/requests.h"
#include "service/flags/options.h"

namespace shardwright {

absl::StatusOr<v1::CompareRequest> MakeCompareRequest(const Arguments& arguments) {
  v1::CompareRequest request;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  for (const std::string& text : arguments.clusters) {
    SW_ASSIGN_OR_RETURN(*request.add_offers(), ReadOffer(text));
  }
  const auto priced = [](const v1::CompareRequest::Offer& offer) { return offer.price() > 0; };
  if (arguments.plot && !arguments.Option("price") &&
      std::ranges::none_of(request.offers(), priced)) {
    return BadInput(
        "--plot shows cost against time, so it needs --price, or a cluster such as 8xH100@2.5");
  }
  SW_ASSIGN_OR_RETURN(*request.mutable_request(), MakePlanRequest(arguments));
  return request;
}

absl::StatusOr<ExitCode> RunCompare(const Arguments& arguments) {
  if (arguments.request) return SaveRequest(*arguments.request, MakeCompareRequest(arguments));
  SW_ASSIGN_OR_RETURN(const v1::CompareResponse response,
                      Call(arguments, &Api::Compare, MakeCompareRequest(arguments)));
  const bool fits = std::ranges::any_of(response.clusters(), &v1::CompareResponse::Row::fits);
  absl::Status written = Emit(arguments, response, Summarize(response), /*save=*/fits).status();
  if (fits && arguments.plot) {
    written.Update(
        At(Printable(*arguments.plot), WriteFileAtomically(*arguments.plot, ToSvg(response))));
  }
  SW_RETURN_IF_ERROR(written);
  if (fits) return kExitDone;
  std::cerr << "error: found no plan that fits; `shardwright plan` says what would help\n";
  return kExitNoFit;
}

absl::StatusOr<v1::CompareResponse> ReadComparison(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  SW_ASSIGN_OR_RETURN(const JsonDocument json, JsonDocument::Parse(bytes));
  if (json.ListSize("clusters") == 0) {
    return BadInput("it has no clusters; give what `compare -o` saved");
  }
  v1::CompareResponse comparison;
  SW_RETURN_IF_ERROR(json.ReadInto(comparison));
  return comparison;
}

}  // namespace shardwright
