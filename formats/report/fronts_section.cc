#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "formats/report/chart.h"
#include "formats/report/sections.h"
#include "formats/text/plan_terms.h"
#include "formats/text/units.h"

namespace shardwright {
namespace {

using Points = google::protobuf::RepeatedPtrField<v1::PlanPoint>;

// A front that release 0.1.0 saved has none.
std::string LayoutOfPoint(const v1::PlanPoint& point) {
  if (!point.has_parallelism()) return "";
  return (point.parallelism().approximate() ? "about " : "") +
         DescribeParallelism(point.parallelism());
}

// `across` places a point, from 0 to 1.
Markup Front(const char* title, const Points& points, std::vector<Tick> ticks,
             const std::function<double(const v1::PlanPoint&)>& across) {
  if (points.empty()) return {};
  double top = 0;
  for (const v1::PlanPoint& point : points) {
    if (point.fits()) top = std::max(top, 1.1 * point.cost().step_seconds());
  }
  Chart chart{.description = title, .across = std::move(ticks), .up = TimeTicks(top)};
  std::string line;
  std::vector<std::vector<Markup>> rows;
  for (const v1::PlanPoint& point : points) {
    const v1::Cost& cost = point.cost();
    rows.push_back({absl::StrCat(point.nodes()), Bytes(cost.peak_memory_bytes()),
                    point.fits() ? FormatSeconds(cost.step_seconds()) : "does not fit",
                    point.fits() && point.has_parallelism() ? Percent(cost.mfu()) : "",
                    Markup(FormatMesh(point.mesh())) + Tag("small", LayoutOfPoint(point))});
    if (!point.fits() || top <= 0) continue;
    const double up = cost.step_seconds() / top;
    absl::StrAppendFormat(&line, "%s%.0f %.0f", line.empty() ? "M" : "L",
                          kChartUnits * across(point), kChartUnits * (1 - up));
    chart.overlay += Tag(
        "i.dot", {},
        {{"style", Position(across(point), up)}, {"title", FormatSeconds(cost.step_seconds())}});
  }
  chart.marks = Path("line", line);
  return Tag("div", Tag("h3", title) + chart.Draw() +
                        Table({"Nodes", "Peak memory", "Step time", "MFU", "Mesh"}, rows, "rrrr"));
}

Markup AgainstMemory(const Points& points) {
  double most = 1;
  for (const v1::PlanPoint& point : points) {
    most = std::max(most, 1.1 * static_cast<double>(point.cost().peak_memory_bytes()));
  }
  return Front("Step time against memory", points, MemoryTicks(most),
               [&](const v1::PlanPoint& point) {
                 return static_cast<double>(point.cost().peak_memory_bytes()) / most;
               });
}

Markup AgainstNodes(const Points& points) {
  constexpr double kMargin = 0.3;  // In doublings.
  constexpr double kClosestTicks = 0.06;
  const auto doublings = [](const v1::PlanPoint& point) {
    return std::log2(static_cast<double>(std::max<int64_t>(point.nodes(), 1)));
  };
  double least = HUGE_VAL;
  double most = 0;
  for (const v1::PlanPoint& point : points) {
    least = std::min(least, doublings(point) - kMargin);
    most = std::max(most, doublings(point) + kMargin);
  }
  const auto across = [&](const v1::PlanPoint& point) {
    return (doublings(point) - least) / (most - least);
  };
  std::vector<Tick> ticks;
  for (const v1::PlanPoint& point : points) {
    if (!ticks.empty() && across(point) - ticks.back().share < kClosestTicks) continue;
    ticks.push_back({across(point), absl::StrCat(point.nodes())});
  }
  return Front("Step time against nodes", points, ticks, across);
}

}  // namespace

Markup FrontsSection(const Report& report) {
  const Markup both =
      AgainstMemory(report.frontier.points()) + AgainstNodes(report.scaling.points());
  return both.html().empty() ? both : Tag("div.columns", both);
}

}  // namespace shardwright
