#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

std::string Count(int64_t count) { return FormatCount(static_cast<double>(count)); }

// The constants of other devices that steps ran on are fitted too, but are not part of the cluster.
bool IsApplied(const v1::Calibration::Figure& constant, const v1::Cluster& cluster) {
  const std::string& owner = constant.owner();
  return owner == "device" || owner == "node" || owner == "network" ||
         std::ranges::any_of(cluster.runtimes(), [&](const v1::Runtime& runtime) {
           return Keyword(runtime.name()) == Keyword(owner);
         });
}

}  // namespace

std::string SummarizeCalibration(const v1::Cluster& cluster) {
  const v1::Calibration& calibration = cluster.calibration();
  std::vector<TextRow> sources = {{"", "timings", "skipped lines"}};
  for (const v1::Calibration::Source& source : calibration.sources()) {
    sources.push_back({source.name(), Count(source.timings()), Count(source.skipped_lines())});
  }
  std::vector<TextRow> fits = {{"", "timings", "before", "fitted", "to expect"}};
  for (const v1::Calibration::Fit& fit : calibration.fits()) {
    fits.push_back(
        {Printable(fit.subject() + (fit.runtime().empty() ? "" : " under " + fit.runtime())),
         Count(fit.timings()), Percent(fit.error_before()), Percent(fit.error()),
         Percent(fit.expected_error())});
  }
  std::vector<TextRow> constants = {{"", "", "before", "now"}};
  for (const v1::Calibration::Figure& constant : calibration.figures()) {
    if (!IsApplied(constant, cluster) || constant.before() == constant.value()) continue;
    constants.push_back(
        {constant.owner(), constant.field(),
         constant.before() == 0 ? "none" : absl::StrFormat("%.4g", constant.before()),
         absl::StrFormat("%.4g", constant.value())});
  }
  std::vector<TextRow> steps = {{"", "measured", "before", "fitted"}};
  for (const v1::Calibration::Step& step : calibration.steps()) {
    steps.push_back({Printable(step.name()), FormatSeconds(step.measured_seconds()),
                     FormatSeconds(step.before_seconds()), FormatSeconds(step.seconds())});
  }
  return absl::StrCat("Calibration of ", Printable(cluster.name()), "\n",
                      FormatTable(sources, "lrr"),
                      fits.size() > 1 ? Section("Mean absolute error", fits, "lrrrr") : "",
                      steps.size() > 1 ? Section("Steps", steps, "lrrr") : "",
                      constants.size() > 1 ? Section("Constants", constants, "llrr") : "");
}

}  // namespace shardwright
