// Places across are shares of the width, so that the plot stretches and its text does not. Colours
// are attributes, which every viewer of SVG reads, and which the report's style sheet overrides.
#include "formats/report/cost_plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace shardwright {
namespace {

constexpr double kPlotLeft = 2, kPlotWidth = 92;                     // In percent.
constexpr double kPlotTop = 24, kPlotHeight = 260, kPlotBelow = 28;  // In pixels.
constexpr double kPlotFrame = kPlotTop + kPlotHeight + kPlotBelow;
constexpr char kInk[] = "#1a2230", kSoftInk[] = "#566173", kRuleInk[] = "#d9dee6",
               kLateInk[] = "#b3261e";

std::string PlotX(double share) {
  return absl::StrFormat("%.2f%%", kPlotLeft + kPlotWidth * share);
}
double PlotY(double share) { return kPlotTop + kPlotHeight * (1 - share); }
std::string Pixels(double value) { return absl::StrFormat("%.1f", value); }

Markup PlotLine(const std::string& classes, const char* colour, CostPlot::Place from,
                CostPlot::Place to, TagAttributes more = {}) {
  more.insert(more.end(), {{"x1", PlotX(from.across)},
                           {"y1", Pixels(PlotY(from.up))},
                           {"x2", PlotX(to.across)},
                           {"y2", Pixels(PlotY(to.up))},
                           {"stroke", colour}});
  return Tag("line." + classes, {}, more);
}

Markup PlotText(const std::string& classes, const char* colour, const std::string& text,
                double across, double y, const char* anchor, double dx = 0) {
  return Tag("text." + classes, text,
             {{"x", PlotX(across)},
              {"y", Pixels(y)},
              {"dx", Pixels(dx)},
              {"text-anchor", anchor},
              {"fill", colour}});
}

// A class and a colour.
std::pair<std::string, const char*> LookOf(const UnitRow& row) {
  if (row.cheapest()) return {"c1", "#0b7a68"};
  if (row.has_meets_deadline() && !row.meets_deadline()) return {"c5", "#6b7788"};
  return {"c0", "#2f6fdb"};
}

Markup PlotAxes(const CostPlot& plot) {
  Markup axes;
  for (int tick = 0; tick <= CostPlot::kIntervals; ++tick) {
    const double share = 1.0 * tick / CostPlot::kIntervals;
    axes += PlotLine("rule", kRuleInk, {0, share}, {1, share}) +
            PlotLine("rule", kRuleInk, {share, 0}, {share, 1});
    const char* anchor = tick == 0 ? "start" : (tick == CostPlot::kIntervals ? "end" : "middle");
    const double outwards = tick == 0 ? -6 : (tick == CostPlot::kIntervals ? 16 : 0);
    axes +=
        PlotText("soft", kSoftInk, plot.time_labels[tick], share, PlotY(0) + 18, anchor, outwards) +
        PlotText("soft", kSoftInk, plot.cost_labels[tick], 0, PlotY(share) + (tick == 0 ? -5 : 14),
                 "start", 4);
  }
  if (!plot.deadline) return axes;
  return axes +
         PlotLine("late", kLateInk, {*plot.deadline, 0}, {*plot.deadline, 1},
                  {{"stroke-width", "1.5"}, {"stroke-dasharray", "5 4"}}) +
         PlotText("late", kLateInk, "deadline", *plot.deadline, kPlotTop - 7,
                  *plot.deadline < 0.1 ? "start" : (*plot.deadline > 0.9 ? "end" : "middle"));
}

// Each cluster's name beside its mark, where a plot of `width` pixels has room for it.
Markup PlotNames(const CostPlot& plot, double width) {
  constexpr double kLetter = 7.2, kLine = 18, kGap = 14, kMark = 11, kCostLabel = 80;
  struct Box {
    double left, right, y;
  };
  const auto x_of = [&](double share) { return (kPlotLeft + kPlotWidth * share) * width / 100; };
  std::vector<Box> taken;
  for (int tick = 1; tick <= CostPlot::kIntervals; ++tick) {
    taken.push_back({0, x_of(0) + kCostLabel, PlotY(1.0 * tick / CostPlot::kIntervals) + 10});
  }
  for (const CostPlot::Point& point : plot.points) {
    taken.push_back(
        {x_of(point.at.across) - kMark, x_of(point.at.across) + kMark, PlotY(point.at.up)});
  }
  Markup names;
  for (const CostPlot::Point& point : plot.points) {
    const auto covers = [&](const CostPlot::Point& other) {
      const bool on_top =
          !point.row->cheapest() && (other.row->cheapest() || other.number > point.number);
      return on_top && std::hypot(x_of(other.at.across) - x_of(point.at.across),
                                  PlotY(other.at.up) - PlotY(point.at.up)) < kMark / 2;
    };
    if (std::ranges::any_of(plot.points, covers)) continue;
    const double length = kLetter * static_cast<double>(point.row->cluster().size());
    for (const int side : {1, -1}) {
      // Below the range on the right, and above it on the left.
      const double start = x_of(point.at.across) + (side > 0 ? kGap : -kGap - length);
      const Box box{start, start + length, PlotY(point.at.up) + 6 * side};
      const auto touches = [&](const Box& other) {
        return other.left < box.right && box.left < other.right &&
               std::abs(other.y - box.y) < kLine;
      };
      if (box.left < 0 || box.right > width || std::ranges::any_of(taken, touches)) continue;
      taken.push_back(box);
      names += PlotText("name", kInk, point.row->cluster(), point.at.across, box.y + 4,
                        side > 0 ? "start" : "end", kGap * side);
      break;
    }
  }
  return names;
}

Markup PlotMarks(const CostPlot& plot, double width) {
  Markup ranges, marks, cheapest;
  for (const auto& [number, row, at, low, high] : plot.points) {
    const auto [look, colour] = LookOf(*row);
    const auto [across, up] = at;
    for (const CostPlot::Place& end : {low, high}) {
      ranges +=
          PlotLine("range." + look, colour, at, end, {{"stroke-width", "2"}, {"opacity", "0.55"}});
    }
    const Markup circle = Tag("circle." + look, {},
                              {{"cx", PlotX(across)},
                               {"cy", Pixels(PlotY(up))},
                               {"r", row->cheapest() ? "11" : "9"},
                               {"fill", colour}});
    (row->cheapest() ? cheapest : marks) +=
        Tag("g",
            Tag("title", row->cluster()) + circle +
                PlotText("mark", "#ffffff", absl::StrCat(number), across, PlotY(up) + 4, "middle"));
  }
  return PlotAxes(plot) + ranges + PlotNames(plot, width) + marks + cheapest;
}

}  // namespace

Markup DrawCostPlot(const CostPlot& plot) {
  constexpr double kLeastWidthWithNames = 640;  // The style sheet hides them in a narrower page.
  return Tag("svg.costs", PlotMarks(plot, kLeastWidthWithNames),
             {{"height", Pixels(kPlotFrame)}, {"role", "img"}, {"aria-label", plot.title}});
}

std::string ToSvg(const v1::CompareResponse& comparison) {
  constexpr double kWidth = 760, kHeading = 34, kLine = 18;
  const CostPlot plot(comparison);
  const Workscale work(comparison.tokens(), comparison.clusters());
  const std::vector<TextRow> table = ComparisonTable(comparison);
  Markup legend;
  double y = kHeading + kPlotFrame;
  for (int i = 0; i < comparison.clusters_size(); ++i) {
    const UnitRow& row = comparison.clusters(i);
    std::vector<std::string> facts;
    if (row.fits()) {
      facts = {FormatDays(work.Days(row)),
               row.has_price() ? FormatDollars(work.Dollars(row)) : "no price"};
    }
    if (!table[i + 1].back().empty()) facts.push_back(table[i + 1].back());
    y += kLine;
    legend += PlotText("name", row.cheapest() ? LookOf(row).second : kInk,
                       absl::StrCat(i + 1, ". ", row.cluster(), ": ", absl::StrJoin(facts, ", ")),
                       0, y, "start");
  }
  y += 1.5 * kLine;
  legend += PlotText("soft", kSoftInk,
                     "Predicted by Shardwright. The line through a mark spans its expected error.",
                     0, y, "start");
  const std::string title = comparison.model_name().empty()
                                ? plot.title
                                : absl::StrCat(comparison.model_name(), ". ", plot.title);
  const Markup content =
      Tag("title", title) +
      Tag("rect", {}, {{"width", "100%"}, {"height", "100%"}, {"fill", "#ffffff"}}) +
      Tag("g", PlotText("name", kInk, title, 0, 26, "start"),
          {{"font-size", "15"}, {"font-weight", "bold"}}) +
      Tag("g", plot.points.empty() ? Markup() : PlotMarks(plot, kWidth),
          {{"transform", absl::StrCat("translate(0 ", kHeading, ")")}}) +
      legend;
  return Tag("svg", content,
             {{"xmlns", "http://www.w3.org/2000/svg"},
              {"width", Pixels(kWidth)},
              {"height", Pixels(y + kLine)},
              {"viewBox", absl::StrCat("0 0 ", kWidth, " ", y + kLine)},
              {"font-family", "system-ui, sans-serif"},
              {"font-size", "12"}})
             .html() +
         "\n";
}

}  // namespace shardwright
