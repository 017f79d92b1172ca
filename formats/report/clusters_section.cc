#include <algorithm>

#include "formats/report/cost_plot.h"
#include "formats/report/sections.h"

namespace shardwright {

Markup ClustersSection(const Report& report) {
  const v1::CompareResponse& comparison = report.comparison;
  if (comparison.clusters().empty()) return {};
  Markup section;
  for (const std::string& sentence : ComparisonFindings(comparison)) {
    section += Tag("p.finding", sentence);
  }
  const std::vector<TextRow> table = ComparisonTable(comparison);
  std::vector<std::vector<Markup>> rows;
  for (int i = 0; i < comparison.clusters_size(); ++i) {
    const UnitRow& row = comparison.clusters(i);
    std::vector<Markup>& cells = rows.emplace_back(table[i + 1].begin(), table[i + 1].end());
    for (Markup* cell : {&cells[1], &cells.back()}) {
      if (row.cheapest()) *cell = Tag("b", *cell);
    }
    if (!row.fits()) cells.back() = Tag("span.bad", cells.back());
  }
  section += Table(table[0], rows, "rl" + std::string(table[0].size() - 3, 'r'));
  if (const std::string legend = UnitTableLegend(comparison.clusters()); !legend.empty()) {
    section += Tag("p.note", legend);
  }
  if (const CostPlot plot(comparison); !plot.points.empty()) {
    section +=
        Tag("h3", plot.title) + DrawCostPlot(plot) +
        Tag("p.note",
            "A mark has its row's number, and the line through it spans the expected error.");
  }
  Markup warnings;
  for (const std::string& warning : comparison.warnings()) {
    if (std::ranges::count(report.plan.warnings(), warning) == 0) warnings += Tag("li", warning);
  }
  if (warnings.html().empty()) return section;
  return section + Tag("ul.warnings", warnings, {{"aria-label", "Warnings of the comparison"}});
}

}  // namespace shardwright
