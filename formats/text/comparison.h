// One job on several clusters: what its summary, its plot and the report all say.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "formats/text/units.h"

namespace shardwright {

// A heading, and a line for each cluster: its number, its name, numbers, and last how it stands.
std::vector<TextRow> ComparisonTable(const v1::CompareResponse& comparison);

// Sentences: which cluster to take, how sure that is, and why some have no numbers.
std::vector<std::string> ComparisonFindings(const v1::CompareResponse& comparison);

// Cost against time. Each axis has kIntervals round steps. It starts at 0, unless its values lie
// so far apart that it is logarithmic.
struct CostPlot {
  static constexpr int kIntervals = 4;
  struct Place {
    double across, up;  // As shares of the axes.
  };
  struct Point {
    int number;  // As in the table.
    const UnitRow* row;
    Place at, low, high;  // The last two are the ends of its expected error.
  };

  explicit CostPlot(const v1::CompareResponse& comparison);

  std::string title;
  std::vector<Point> points;  // Those that fit and have a price. They point into the comparison.
  std::array<std::string, kIntervals + 1> time_labels, cost_labels;
  std::optional<double> deadline;  // As a share. Absent if it lies far from every point.
};

}  // namespace shardwright
