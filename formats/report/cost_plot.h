// The plot of a comparison: cost against time.
#pragma once

#include <string>

#include "formats/report/markup.h"
#include "formats/text/comparison.h"

namespace shardwright {

// For the report. It stretches with the page, and its marks have the numbers of the table's rows.
Markup DrawCostPlot(const CostPlot& plot);

// A file of its own, with a title and a legend.
std::string ToSvg(const v1::CompareResponse& comparison);

}  // namespace shardwright
