// One job on several clusters: what its summary, its plot and the report all say.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/text/units.h"

namespace shardwright {

// A heading, and a line for each cluster: its number, its name, numbers, and last how it stands.
std::vector<TextRow> ComparisonTable(const v1::CompareResponse& comparison);

// Sentences: which cluster to take, how sure that is, and why some have no numbers.
std::vector<std::string> ComparisonFindings(const v1::CompareResponse& comparison);

// Cost against time. Both axes start at 0, and have kIntervals round steps.
struct CostPlot {
  static constexpr int kIntervals = 4;
  struct Point {
    int number;  // As in the table.
    const UnitRow* row;
    double across, up;  // As shares of the axes.
  };

  explicit CostPlot(const v1::CompareResponse& comparison);
  std::string TimeLabel(int tick) const;
  std::string CostLabel(int tick) const;

  std::string title;
  std::vector<Point>
      points;  // The clusters that fit and have a price. They point into the comparison.
  double most_days = 0, most_dollars = 0;
  std::optional<double> deadline;  // As a share. Absent if it lies far beyond every point.
};

}  // namespace shardwright
