#include "formats/text/comparison.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"

namespace shardwright {
namespace {

std::string RoundDays(double days) { return absl::StrReplaceAll(FormatDays(days), {{".0 ", " "}}); }

class Recommendation {
 public:
  explicit Recommendation(const v1::CompareResponse& comparison)
      : rows_(comparison.clusters()),
        work_(comparison.tokens(), rows_),
        deadline_(comparison.deadline_days()) {}

  std::vector<std::string> Sentences() const {
    const UnitRow* fastest = Least(&Workscale::Days, [](const UnitRow&) { return true; });
    if (fastest == nullptr) return {"The job fits on none of these clusters."};
    const auto marked = std::ranges::find_if(rows_, &UnitRow::cheapest);
    if (deadline_ > 0) return AgainstDeadline(*fastest, marked == rows_.end() ? nullptr : &*marked);
    std::vector<std::string> sentences;
    if (marked != rows_.end()) sentences.push_back("The cheapest is " + Describe(*marked));
    sentences.push_back("The fastest is " + (marked != rows_.end() && &*marked == fastest
                                                 ? "the same."
                                                 : Describe(*fastest)));
    return sentences;
  }

 private:
  // Of those that fit, and have that measure.
  template <typename Wanted>
  const UnitRow* Least(double (Workscale::*measure)(const UnitRow&) const, Wanted wanted) const {
    const UnitRow* least = nullptr;
    for (const UnitRow& row : rows_) {
      const double own = (work_.*measure)(row);
      if (!row.fits() || own == 0 || !wanted(row)) continue;
      if (least == nullptr || own < (work_.*measure)(*least)) least = &row;
    }
    return least;
  }

  // Its number tells it from another of the same name.
  std::string Name(const UnitRow& row) const {
    if (std::ranges::count(rows_, row.cluster(), &UnitRow::cluster) == 1) return row.cluster();
    const auto place =
        std::ranges::find_if(rows_, [&](const UnitRow& each) { return &each == &row; });
    return absl::StrCat(row.cluster(), " (number ", place - rows_.begin() + 1, ")");
  }

  std::string Describe(const UnitRow& row) const {
    const ErrorRange range(row.expected_error());
    const double days = work_.Days(row);
    const double dollars = work_.Dollars(row);
    return absl::StrCat(Name(row), ": ", FormatDays(days), " (", range.Of(days, FormatDays), ")",
                        dollars > 0 ? absl::StrCat(" and ", FormatDollars(dollars), " (",
                                                   range.Of(dollars, FormatDollars), ")")
                                    : "",
                        work_.given ? "" : " for " + work_.name(), ".");
  }

  bool SurelyMeets(const UnitRow& row) const {
    return work_.Days(row) * ErrorRange(row.expected_error()).high <= deadline_;
  }
  bool MayMeet(const UnitRow& row) const {
    return work_.Days(row) * ErrorRange(row.expected_error()).low <= deadline_;
  }

  std::vector<std::string> AgainstDeadline(const UnitRow& fastest, const UnitRow* marked) const {
    const std::string deadline = "the deadline of " + RoundDays(deadline_);
    std::vector<std::string> sentences;
    if (!fastest.meets_deadline()) {
      sentences = {absl::StrCat("No cluster meets ", deadline, "."),
                   "The fastest is " + Describe(fastest)};
      if (MayMeet(fastest)) sentences.emplace_back("It misses by less than the expected error.");
      return sentences;
    }
    if (marked == nullptr) {
      sentences = {
          absl::StrCat("No cluster that meets ", deadline, " has a price, so none is marked."),
          "The fastest is " + Describe(fastest)};
    } else {
      sentences = {absl::StrCat("The cheapest that meets ", deadline, " is ", Describe(*marked))};
    }
    if (!SurelyMeets(marked == nullptr ? fastest : *marked)) {
      sentences.emplace_back(
          "Its margin is within the expected error, so it may miss the deadline.");
      const UnitRow* safe =
          Least(&Workscale::Dollars, [&](const UnitRow& row) { return SurelyMeets(row); });
      if (safe != nullptr)
        sentences.push_back("The cheapest with a wider margin is " + Describe(*safe));
    }
    const UnitRow* near =
        Least(&Workscale::Dollars, [&](const UnitRow& row) { return MayMeet(row); });
    if (marked != nullptr && near != nullptr && !near->meets_deadline()) {
      sentences.push_back(Name(*near) + " costs less, and misses by less than the expected error.");
    }
    return sentences;
  }

  const UnitRows& rows_;
  Workscale work_;
  double deadline_;  // In days; 0 without one.
};

std::string Standing(const UnitRow& row) {
  if (!row.error().empty()) return "has no plan";
  if (!row.fits()) return "does not fit";
  if (!row.has_meets_deadline()) return row.cheapest() ? "* cheapest" : "";
  if (!row.meets_deadline()) return "misses the deadline";
  return row.cheapest() ? "* cheapest in time" : "in time";
}

// The least multiple of a round step that is not below `value`.
double RoundAxis(double value) {
  const double step = value / CostPlot::kIntervals;
  const double decade = std::pow(10, std::floor(std::log10(step)));
  for (const double factor : {1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0}) {
    if (factor * decade >= step) return CostPlot::kIntervals * factor * decade;
  }
  return CostPlot::kIntervals * 10 * decade;
}

std::string DrawAsText(const CostPlot& plot) {
  constexpr int kStepColumns = 16, kStepLines = 3;
  constexpr int kColumns = kStepColumns * CostPlot::kIntervals,
                kLines = kStepLines * CostPlot::kIntervals;
  const auto cell = [](double share, int cells) {
    return std::clamp(static_cast<int>(std::lround(share * cells)), 1, cells);
  };
  std::vector<std::string> lines(kLines + 1, "|" + std::string(kColumns, ' '));
  if (plot.deadline) {
    for (std::string& line : lines) line[cell(*plot.deadline, kColumns)] = ':';
  }
  for (const CostPlot::Point& point : plot.points) {
    std::string& line = lines[cell(point.up, kLines)];
    std::string mark = absl::StrCat(point.number, point.row->cheapest() ? "*" : "");
    size_t column = cell(point.across, kColumns);
    if (plot.deadline && column == cell(*plot.deadline, kColumns)) {
      column =
          point.row->meets_deadline() && column > mark.size() ? column - mark.size() : column + 1;
    }
    // Marks that would touch are listed with commas.
    const auto taken = [&](size_t at) {
      return at < line.size() && line[at] > ' ' && line[at] < ':';
    };
    for (size_t at = column - 1; at <= column + mark.size(); ++at) {
      if (!taken(at)) continue;
      while (taken(at)) ++at;
      column = at;
      if (mark[0] != ',') mark.insert(0, ",");
    }
    line.resize(std::max(line.size(), column + mark.size()), ' ');
    line.replace(column, mark.size(), mark);
  }
  lines[0] = "+";
  std::string times = "0";
  for (int tick = 1; tick <= CostPlot::kIntervals; ++tick) {
    lines[0] += std::string(kStepColumns - 1, '-') + "+";
    const std::string label = plot.TimeLabel(tick);
    const int start = tick * kStepColumns - static_cast<int>(label.size()) / 2;
    times.append(std::max(start - static_cast<int>(times.size()), 1), ' ').append(label);
  }
  size_t width = 0;
  for (int tick = 0; tick <= CostPlot::kIntervals; ++tick) {
    width = std::max(width, plot.CostLabel(tick).size());
  }
  std::string text = absl::StrCat("\n", plot.title,
                                  plot.deadline ? "; the dotted line is the deadline" : "", "\n");
  const auto add = [&](const std::string& label, std::string_view line) {
    absl::StrAppendFormat(&text, "  %*s %s\n", static_cast<int>(width), label,
                          absl::StripTrailingAsciiWhitespace(line));
  };
  for (int i = kLines; i >= 0; --i)
    add(i % kStepLines == 0 ? plot.CostLabel(i / kStepLines) : "", lines[i]);
  add("", times);
  return text;
}

}  // namespace

std::vector<TextRow> ComparisonTable(const v1::CompareResponse& comparison) {
  const UnitRows& rows = comparison.clusters();
  const bool priced = std::ranges::any_of(rows, &UnitRow::has_price);
  std::vector<TextRow> table = UnitTable("cluster", rows, Workscale(comparison.tokens(), rows));
  for (int i = 0; i < std::ssize(table); ++i) {
    TextRow& line = table[i];
    if (priced && i == 0) line.insert(line.begin() + 1, "price");
    if (priced && i > 0) {
      line.insert(line.begin() + 1,
                  rows[i - 1].has_price() ? FormatDollars(rows[i - 1].price()) : "");
    }
    line.insert(line.begin(), i == 0 ? "" : absl::StrCat(i));
    line.push_back(i == 0 ? "" : Standing(rows[i - 1]));
  }
  return table;
}

std::vector<std::string> ComparisonFindings(const v1::CompareResponse& comparison) {
  std::vector<std::string> sentences = Recommendation(comparison).Sentences();
  for (const UnitRow& row : comparison.clusters()) {
    const v1::Cost& cost = row.cost();
    if (!row.error().empty()) {
      sentences.push_back(absl::StrCat(row.cluster(), " has no plan: ", row.error(), "."));
    } else if (!FitsOnHost(cost)) {
      sentences.push_back(
          absl::StrCat("On ", row.cluster(), " what is offloaded does not fit on the host."));
    } else if (!row.fits()) {
      sentences.push_back(absl::StrCat("On ", row.cluster(), " the smallest plan found needs ",
                                       Bytes(cost.peak_memory_bytes()), " a device, of ",
                                       Bytes(cost.memory_limit_bytes()), "."));
    }
  }
  return sentences;
}

CostPlot::CostPlot(const v1::CompareResponse& comparison) {
  constexpr double kRoom = 1.05, kWidestRange = 1.5, kFarthestDeadline = 3, kLargest = 1e100;
  const Workscale work(comparison.tokens(), comparison.clusters());
  title = "Cost against time, for " + work.name();
  for (int i = 0; i < comparison.clusters_size(); ++i) {
    const UnitRow& row = comparison.clusters(i);
    const Point point{i + 1, &row, work.Days(row), work.Dollars(row)};
    const auto [least, most] = std::minmax(point.across, point.up);
    if (!row.fits() || least < 1 / kLargest || most > kLargest) continue;
    points.push_back(point);
    const double reach = kRoom * std::min(ErrorRange(row.expected_error()).high, kWidestRange);
    most_days = std::max(most_days, reach * point.across);
    most_dollars = std::max(most_dollars, reach * point.up);
  }
  if (points.empty()) return;
  const double last_day = comparison.deadline_days();
  const bool shown = last_day > 0 && last_day <= kFarthestDeadline * most_days;
  if (shown) most_days = std::max(most_days, kRoom * last_day);
  double in_day = 1;  // Of the unit in which the steps are round.
  for (const double factor : {24, 60, 60}) {
    if (most_days * in_day < kIntervals) in_day *= factor;
  }
  most_days = RoundAxis(most_days * in_day) / in_day;
  most_dollars = RoundAxis(most_dollars);
  if (shown) deadline = last_day / most_days;
  for (Point& point : points) {
    point.across /= most_days;
    point.up /= most_dollars;
  }
}

std::string CostPlot::TimeLabel(int tick) const {
  return tick == 0 ? "0" : RoundDays(most_days * tick / kIntervals);
}

std::string CostPlot::CostLabel(int tick) const {
  return FormatDollars(most_dollars * tick / kIntervals);
}

std::string Summarize(const v1::CompareResponse& comparison) {
  const std::vector<TextRow> table = ComparisonTable(comparison);
  const std::string legend = UnitTableLegend(comparison.clusters());
  const std::string& model = comparison.model_name();
  std::string text =
      absl::StrCat("The best plan for ", model.empty() ? "the model" : Printable(model),
                   " on each cluster, as predicted\n",
                   FormatTable(table, "rl" + std::string(table[0].size() - 3, 'r')),
                   legend.empty() ? "" : "  " + legend + "\n", "\n");
  for (const std::string& sentence : ComparisonFindings(comparison)) {
    absl::StrAppend(&text, Printable(sentence), "\n");
  }
  const CostPlot plot(comparison);
  return plot.points.empty() ? text : text + DrawAsText(plot);
}

}  // namespace shardwright
