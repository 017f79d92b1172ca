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

// "30 days" for "30.0 days", and "1 day".
std::string RoundDays(double days) {
  std::string text = absl::StrReplaceAll(FormatDays(days), {{".0 ", " "}});
  if (text.starts_with("1 ") && text != "1 s") text.pop_back();
  return text;
}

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
      if (safe != nullptr) {
        sentences.push_back("The cheapest with a wider margin is " + Describe(*safe));
      }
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
  return row.cheapest() ? "* cheapest on time" : "on time";
}

class RoundAxis {
 public:
  // It holds the values from `least` to `most`, which are positive. Its ticks are round in `unit`.
  RoundAxis(double least, double most, double unit) {
    constexpr double kWidestLinear = 12;
    if (most <= kWidestLinear * least) {
      step_ = unit * RoundUp(most / unit / CostPlot::kIntervals, {1, 1.5, 2, 2.5, 3, 4, 5, 6, 8});
      return;
    }
    start_ = unit / RoundUp(unit / least, {1, 2, 5});
    step_ = RoundUp(std::pow(most / start_, 1.0 / CostPlot::kIntervals), {1, 2, 3, 4, 5});
  }

  bool logarithmic() const { return start_ > 0; }
  double Value(int tick) const {
    return logarithmic() ? start_ * std::pow(step_, tick) : step_ * tick;
  }
  double Share(double value) const {
    const double ticks = logarithmic() ? std::log(value / start_) / std::log(step_) : value / step_;
    return ticks / CostPlot::kIntervals;
  }

 private:
  // To one of `digits` times a power of ten.
  static double RoundUp(double value, std::initializer_list<double> digits) {
    const double decade = std::pow(10, std::floor(std::log10(value)));
    for (const double digit : digits) {
      if (digit * decade >= value) return digit * decade;
    }
    return 10 * decade;
  }

  double start_ = 0;
  double step_ = 0;  // A difference, or a ratio.
};

// Marks that would touch are listed with commas.
void PutMark(std::string mark, size_t column, std::string& line) {
  const auto taken = [&](size_t at) {
    return at < line.size() && line[at] != ' ' && line[at] != '|';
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

std::string DrawAsText(const CostPlot& plot) {
  constexpr int kStepColumns = 16, kStepLines = 3;
  constexpr int kColumns = kStepColumns * CostPlot::kIntervals,
                kLines = kStepLines * CostPlot::kIntervals;
  const auto cell = [](double share, int cells) {
    return std::clamp(static_cast<int>(std::lround(share * cells)), 1, cells);
  };
  std::vector<std::string> lines(kLines + 1, "|" + std::string(kColumns + 1, ' '));
  std::vector<CostPlot::Point> points = plot.points;
  std::ranges::stable_sort(points, {},
                           [](const CostPlot::Point& point) { return point.at.across; });
  for (const CostPlot::Point& point : points) {
    PutMark(absl::StrCat(point.number, point.row->cheapest() ? "*" : ""),
            cell(point.at.across, kColumns), lines[cell(point.at.up, kLines)]);
  }
  for (std::string& line : lines) {
    if (!plot.deadline) break;
    if (char& place = line[cell(*plot.deadline, kColumns)]; place == ' ') place = ':';
  }
  lines[0] = "+";
  std::string times = plot.time_labels[0];
  for (int tick = 1; tick <= CostPlot::kIntervals; ++tick) {
    lines[0] += std::string(kStepColumns - 1, '-') + "+";
    const std::string& label = plot.time_labels[tick];
    const int start = tick * kStepColumns - static_cast<int>(label.size()) / 2;
    times.append(std::max(start - static_cast<int>(times.size()), 1), ' ').append(label);
  }
  size_t width = 0;
  for (const std::string& label : plot.cost_labels) width = std::max(width, label.size());
  std::string text = absl::StrCat("\n", plot.title,
                                  plot.deadline ? "; the dotted line is the deadline" : "", "\n");
  const auto add = [&](const std::string& label, std::string_view line) {
    absl::StrAppendFormat(&text, "  %*s %s\n", static_cast<int>(width), label,
                          absl::StripTrailingAsciiWhitespace(line));
  };
  for (int i = kLines; i >= 0; --i) {
    add(i % kStepLines == 0 ? plot.cost_labels[i / kStepLines] : "", lines[i]);
  }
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
  Place least{kLargest, kLargest};  // These two are in days and dollars.
  Place most{0, 0};
  for (int i = 0; i < comparison.clusters_size(); ++i) {
    const UnitRow& row = comparison.clusters(i);
    const double days = work.Days(row);
    const double dollars = work.Dollars(row);
    if (!row.fits() || std::min(days, dollars) < 1 / kLargest ||
        std::max(days, dollars) > kLargest) {
      continue;
    }
    points.push_back({.number = i + 1, .row = &row});
    const ErrorRange range(row.expected_error());
    const double low = std::max(range.low, 1 / kWidestRange);
    const double high = kRoom * std::min(range.high, kWidestRange);
    least = {std::min(least.across, low * days), std::min(least.up, low * dollars)};
    most = {std::max(most.across, high * days), std::max(most.up, high * dollars)};
  }
  if (points.empty()) return;
  const double last_day = comparison.deadline_days();
  const bool shown =
      last_day >= least.across / kFarthestDeadline && last_day <= kFarthestDeadline * most.across;
  if (shown) {
    least.across = std::min(least.across, last_day / kRoom);
    most.across = std::max(most.across, last_day * kRoom);
  }
  double unit = 1;  // A day, an hour, a minute or a second.
  for (const double factor : {24, 60, 60}) {
    if (most.across < kIntervals * unit) unit /= factor;
  }
  const RoundAxis time(least.across, most.across, unit);
  const RoundAxis cost(least.up, most.up, 1);
  if (shown) deadline = time.Share(last_day);
  if (time.logarithmic() || cost.logarithmic()) {
    absl::StrAppend(&title, " (logarithmic", cost.logarithmic() ? "" : " time",
                    time.logarithmic() ? "" : " cost", ")");
  }
  for (int tick = 0; tick <= kIntervals; ++tick) {
    time_labels[tick] = time.Value(tick) == 0 ? "0" : RoundDays(time.Value(tick));
    cost_labels[tick] = FormatDollars(cost.Value(tick));
  }
  for (Point& point : points) {
    const double days = work.Days(*point.row);
    const double dollars = work.Dollars(*point.row);
    const auto place = [&](double factor) {
      factor = std::max({factor, time.Value(0) / days, cost.Value(0) / dollars});
      factor = std::min({factor, time.Value(kIntervals) / days, cost.Value(kIntervals) / dollars});
      return Place{time.Share(factor * days), cost.Share(factor * dollars)};
    };
    const ErrorRange range(point.row->expected_error());
    point.at = place(1);
    point.low = place(range.low);
    point.high = place(range.high);
  }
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
