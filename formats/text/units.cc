#include "formats/text/units.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/text.h"
#include "formats/text/plan_terms.h"

namespace shardwright {
namespace {

constexpr double kDaySeconds = 86400, kDayHours = 24;
constexpr char kApproximateLayout[] = "the degrees of most of its operators";

bool HasTokens(const UnitRow& row) { return row.cost().tokens_per_second_per_device() > 0; }

std::string DescribeThroughput(const UnitRow& row) {
  const v1::Cost& cost = row.cost();
  const double tokens = cost.tokens_per_second_per_device();
  const std::string rate =
      HasTokens(row)
          ? absl::StrCat(FormatRate(tokens), " tokens/s a device (",
                         FormatRate(tokens * static_cast<double>(row.devices())), " in all)")
          : FormatRate(cost.samples_per_second()) + " samples/s";
  return absl::StrCat(rate, ", MFU ", Percent(cost.mfu()), " (model FLOPs utilisation)",
                      row.fits() ? "" : ", if it fitted");
}

std::string TitledUnits(const std::string& title, const std::string& first_column,
                        const UnitRows& rows, double tokens) {
  std::vector<TextRow> table = UnitTable(first_column, rows, Workscale(tokens, rows));
  const std::string alignment(table[0].size(), 'r');
  for (int i = 0; i < rows.size(); ++i) {
    if (!rows[i].fits()) table[i + 1].emplace_back("does not fit");
  }
  const std::string legend = UnitTableLegend(rows);
  return absl::StrCat(title, "\n", FormatTable(table, alignment),
                      legend.empty() ? "" : "  " + legend + "\n", "\n");
}

std::string UnitsOfSeries(const google::protobuf::RepeatedPtrField<v1::PlanPoint>& points,
                          const v1::JobOptions& options, const std::string& first_column,
                          std::string (*name)(const v1::PlanPoint&)) {
  UnitRows rows;
  for (const v1::PlanPoint& point : points) {
    UnitRow& row = *rows.Add();
    row.set_cluster(name(point));
    row.set_devices(point.devices());
    if (options.price() > 0) row.set_price(options.price());
    row.set_fits(point.fits());
    row.set_expected_error(point.expected_error());
    *row.mutable_cost() = point.cost();
    *row.mutable_parallelism() = point.parallelism();
  }
  return TitledUnits("Predicted throughput", first_column, rows, options.tokens());
}

}  // namespace

std::string DescribeParallelism(const v1::Parallelism& p) {
  return absl::StrCat("dp=", p.dp(), ", tp=", p.tp(), ", pp=", p.pp(), ", cp=", p.cp(),
                      ", ep=", p.ep(), ", ZeRO ", p.zero(),
                      p.vpp() > 1 ? absl::StrCat(", vpp=", p.vpp()) : "", p.sp() ? ", sp" : "");
}

std::string DescribeApproximation(const v1::Plan& plan) {
  const v1::Parallelism& p = plan.parallelism();
  if (!plan.allocation().groups().empty()) {
    return "approximate: its groups of devices have layouts of their own";
  }
  const int64_t ways =
      SaturatingProduct(SaturatingProduct(p.dp(), p.tp()), SaturatingProduct(p.pp(), p.cp()));
  const int64_t repeats = ways > 0 ? plan.devices() / ways : 1;
  return absl::StrCat("approximate: ", kApproximateLayout,
                      repeats > 1 ? absl::StrCat(", which ", repeats, " devices repeat") : "");
}

std::string FormatRate(double rate) {
  return rate >= 100 ? FormatCount(rate) : absl::StrFormat("%.3g", rate);
}

std::string FormatTokens(double tokens) {
  for (const auto& [size, suffix] :
       {std::pair(1e12, "T"), std::pair(1e9, "B"), std::pair(1e6, "M")}) {
    if (tokens >= size) return absl::StrCat(tokens / size, suffix);
  }
  return FormatCount(tokens);
}

std::string FormatDays(double days) {
  if (days >= 1000) return FormatCount(days) + " days";
  for (const auto& [in_day, unit] : {std::pair(1.0, " days"), std::pair(kDayHours, " hours"),
                                     std::pair(60 * kDayHours, " minutes")}) {
    if (days * in_day >= 1) return absl::StrFormat("%.1f%s", days * in_day, unit);
  }
  return absl::StrFormat("%.3g s", days * kDaySeconds);
}

std::string FormatDollars(double dollars) {
  if (dollars >= 100) return "$" + FormatCount(dollars);
  return dollars >= 0.1 ? absl::StrFormat("$%.2f", dollars) : absl::StrFormat("$%.2g", dollars);
}

// The error is a share of the real time, so one of 100% would have no upper end.
ErrorRange::ErrorRange(double expected_error) {
  constexpr double kLargestError = 0.9;
  const double error = expected_error > 0 ? expected_error : 0;
  low = 1 / (1 + error);
  high = 1 / (1 - std::min(error, kLargestError));
}

std::string ErrorRange::Of(double value, std::string (*format)(double)) const {
  return absl::StrCat(format(value * low), " to ", format(value * high));
}

UnitRow UnitRowOf(const v1::Plan& plan) {
  UnitRow row;
  row.set_cluster(plan.cluster().name());
  row.set_devices(SaturatingSum(plan.devices(), plan.allocation().idle_devices()));
  if (plan.options().price() > 0) row.set_price(plan.options().price());
  row.set_fits(Fits(plan.cost()));
  *row.mutable_cost() = plan.cost();
  *row.mutable_parallelism() = plan.parallelism();
  row.set_layout(plan.layout());
  row.set_expected_error(plan.accuracy().expected_error());
  return row;
}

Workscale::Workscale(double tokens, bool has_sequence)
    : given(tokens > 0),
      in_tokens(given || has_sequence),
      amount(given ? tokens : (in_tokens ? 1e9 : 1e6)) {}

Workscale::Workscale(double tokens, const UnitRows& rows)
    : Workscale(tokens, std::ranges::any_of(rows, HasTokens)) {}

double Workscale::Days(const UnitRow& row) const {
  const v1::Cost& cost = row.cost();
  const double rate = in_tokens
                          ? cost.tokens_per_second_per_device() * static_cast<double>(row.devices())
                          : cost.samples_per_second();
  const double days = amount / rate / kDaySeconds;
  return days > 0 && std::isfinite(days) ? days : 0;
}

double Workscale::Dollars(const UnitRow& row) const {
  const double dollars = Days(row) * kDayHours * static_cast<double>(row.devices()) * row.price();
  return dollars > 0 && std::isfinite(dollars) ? dollars : 0;
}

std::string Workscale::name() const {
  return FormatTokens(amount) + (in_tokens ? " tokens" : " samples");
}

std::vector<TextRow> AfterUnits(const v1::Plan& plan, const std::vector<TextRow>& rest) {
  if (!plan.has_parallelism()) return rest;
  const v1::Parallelism& degrees = plan.parallelism();
  const UnitRow row = UnitRowOf(plan);
  std::vector<TextRow> facts = {
      {"layout",
       absl::StrCat(DescribeParallelism(degrees),
                    degrees.approximate() ? " (" + DescribeApproximation(plan) + ")" : "")},
      {"throughput", DescribeThroughput(row)}};
  const Workscale work(plan.options().tokens(), HasTokens(row));
  const ErrorRange range(row.expected_error());
  const std::string run = plan.options().inference() ? "inference" : "training";
  if (const double days = work.Days(row); work.given && days > 0) {
    facts.push_back(
        {run + " time", absl::StrCat(FormatDays(days), " for ", work.name(), " (",
                                     range.Of(days, FormatDays), ", by the expected error)")});
  }
  if (const double dollars = work.Dollars(row); dollars > 0) {
    facts.push_back({run + " cost",
                     absl::StrCat(FormatDollars(dollars), " for ", work.name(), " (",
                                  range.Of(dollars, FormatDollars), "), at ",
                                  FormatDollars(row.price()), " a device-hour and ",
                                  FormatDollars(row.price() * static_cast<double>(row.devices())),
                                  " an hour in all")});
  }
  facts.insert(facts.end(), rest.begin(), rest.end());
  return facts;
}

std::vector<TextRow> UnitTable(const std::string& title, const UnitRows& rows,
                               const Workscale& work) {
  const bool priced = std::ranges::any_of(rows, &UnitRow::has_price);
  const bool ranged = (priced || work.given) && std::ranges::any_of(rows, [](const UnitRow& row) {
                        return row.expected_error() > 0;
                      });
  TextRow heading = {title, "dp", "tp",   "pp",
                     "cp",  "ep", "ZeRO", work.in_tokens ? "tokens/s a device" : "samples/s",
                     "MFU"};
  if (work.given) heading.push_back(work.name() + " take");
  if (priced) heading.push_back(work.given ? "and cost" : work.name() + " cost");
  if (ranged) heading.emplace_back("expected error");
  std::vector<TextRow> table = {heading};
  for (const UnitRow& row : rows) {
    TextRow& line = table.emplace_back(TextRow{row.cluster()});
    if (row.has_parallelism() && row.fits()) {
      const v1::Parallelism& p = row.parallelism();
      const v1::Cost& cost = row.cost();
      line.push_back(absl::StrCat(p.approximate() ? "~" : "", p.dp()));
      for (const int64_t degree : {p.tp(), p.pp(), p.cp(), p.ep(), int64_t{p.zero()}}) {
        line.push_back(absl::StrCat(degree));
      }
      line.push_back(FormatRate(work.in_tokens ? cost.tokens_per_second_per_device()
                                               : cost.samples_per_second()));
      line.push_back(Percent(cost.mfu()));
      if (work.given) line.push_back(FormatDays(work.Days(row)));
      if (priced) line.push_back(row.has_price() ? FormatDollars(work.Dollars(row)) : "no price");
      if (const ErrorRange range(row.expected_error()); ranged) {
        line.push_back(
            absl::StrFormat("%+.0f%% to %+.0f%%", 100 * (range.low - 1), 100 * (range.high - 1)));
      }
    }
    line.resize(heading.size());
  }
  return table;
}

std::string UnitTableLegend(const UnitRows& rows) {
  const auto approximate = [](const UnitRow& row) {
    return row.fits() && row.parallelism().approximate();
  };
  if (std::ranges::none_of(rows, approximate)) return "";
  return absl::StrCat("~ marks a plan that is no conventional layout. It shows ",
                      kApproximateLayout, ".");
}

std::string DescribeUnits(const v1::Plan& first, const v1::Plan& second) {
  UnitRows rows;
  for (const auto& [name, plan, other] :
       {std::tuple("first", &first, &second), std::tuple("second", &second, &first)}) {
    UnitRow& row = *rows.Add() = UnitRowOf(*plan);
    row.set_cluster(name);
    if (!row.has_price() && other->options().price() > 0 &&
        plan->cluster().name() == other->cluster().name()) {
      row.set_price(other->options().price());
    }
  }
  const double tokens =
      first.options().tokens() > 0 ? first.options().tokens() : second.options().tokens();
  const bool both = HasTokens(rows[0]) && HasTokens(rows[1]);
  return TitledUnits("Predicted throughput", "plan", rows, both ? tokens : 0);
}

std::string DescribeUnits(const v1::FrontierResponse& front, const v1::JobOptions& options) {
  return UnitsOfSeries(front.points(), options, "peak memory", [](const v1::PlanPoint& point) {
    return Bytes(point.cost().peak_memory_bytes());
  });
}

std::string DescribeUnits(const v1::ScalingResponse& scaling, const v1::JobOptions& options) {
  return UnitsOfSeries(scaling.points(), options, "nodes",
                       [](const v1::PlanPoint& point) { return absl::StrCat(point.nodes()); });
}

}  // namespace shardwright
