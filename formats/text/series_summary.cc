#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"

namespace shardwright {
namespace {

// Adds the columns that both tables end with.
TextRow Row(TextRow row, const v1::PlanPoint& point) {
  row.insert(row.end(),
             {FormatMesh(point.mesh()), absl::StrCat(point.vpp()),
              absl::StrCat(point.micro_batches()), absl::StrCat(point.recomputed_blocks())});
  return row;
}

TextRow Heading(TextRow row) {
  row.insert(row.end(), {"mesh", "vpp", "micro-batches", "recomputed blocks"});
  return row;
}

std::string PeakCell(const v1::PlanPoint& point) { return Bytes(point.cost().peak_memory_bytes()); }

std::string StepCell(const v1::PlanPoint& point) {
  return point.fits() ? FormatSeconds(point.cost().step_seconds()) : "does not fit";
}

}  // namespace

std::string Summarize(const v1::FrontierResponse& front) {
  std::vector<TextRow> rows = {Heading({"peak memory", "step time", "slower"})};
  for (const v1::PlanPoint& point : front.points()) {
    const double fastest = front.points(0).cost().step_seconds();
    const double more = fastest > 0 ? point.cost().step_seconds() / fastest - 1 : 0;
    rows.push_back(Row({PeakCell(point), StepCell(point), Percent(more)}, point));
  }
  return "Predicted time against memory\n" + FormatTable(rows, "rrrlrrr");
}

std::string Summarize(const v1::ScalingResponse& scaling) {
  const auto device_seconds = [](const v1::PlanPoint& point) {
    return point.cost().step_seconds() * static_cast<double>(point.devices());
  };
  const auto first = std::ranges::find_if(scaling.points(), &v1::PlanPoint::fits);
  std::vector<TextRow> rows = {
      Heading({"nodes", "devices", "step time", "efficiency", "peak memory"})};
  for (const v1::PlanPoint& point : scaling.points()) {
    const std::string efficiency =
        point.fits() && device_seconds(point) > 0
            ? absl::StrFormat("%.0f%%", 100 * device_seconds(*first) / device_seconds(point))
            : "";
    rows.push_back(Row({absl::StrCat(point.nodes()), absl::StrCat(point.devices()), StepCell(point),
                        efficiency, PeakCell(point)},
                       point));
  }
  return absl::StrCat(
      "Predicted time against nodes\n", FormatTable(rows, "rrrrrlrrr"),
      scaling.has_fewest_nodes()
          ? absl::StrCat("The fewest nodes found on which it fits: ", scaling.fewest_nodes(), "\n")
          : "The smallest plan found fits on none of these.\n");
}

}  // namespace shardwright
