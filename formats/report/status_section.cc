#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "formats/report/chart.h"
#include "formats/report/sections.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "formats/text/units.h"

namespace shardwright {
namespace {

// `classes` follow "card", as in ".bad".
Markup Card(const std::string& name, const std::string& value, const std::string& note,
            const std::string& classes = "") {
  return Tag("div.card" + classes, Tag("dt", name) + Tag("dd.value", value) + Tag("dd", note));
}

Markup Bar(const std::string& colour, double share) {
  return Tag("i." + colour, {},
             {{"style", absl::StrFormat("width:%.2f%%", share > 0 ? 100 * share : 0)}});
}

Markup UnitCards(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const UnitRow row = UnitRowOf(plan);
  const auto devices = static_cast<double>(row.devices());
  const double tokens = cost.tokens_per_second_per_device();
  Markup cards =
      Card("Layout", DescribeParallelism(plan.parallelism()),
           plan.parallelism().approximate() ? DescribeApproximation(plan) : "a conventional layout",
           ".double.words") +
      (tokens > 0 ? Card("Tokens a second a device", FormatRate(tokens),
                         FormatRate(tokens * devices) + " in all")
                  : Card("Samples a second", FormatRate(cost.samples_per_second()),
                         FormatCount(static_cast<double>(plan.batch())) + " in a step")) +
      Card("Model FLOPs utilisation", Percent(cost.mfu()), "MFU, of the dense bf16 peak");
  const Workscale work(plan.options().tokens(), tokens > 0);
  const ErrorRange range(row.expected_error());
  const double days = work.Days(row);
  const double dollars = work.Dollars(row);
  if (!work.given && dollars == 0) return cards;
  const std::string width = dollars > 0 ? ".double" : ".whole";
  cards += Card("Time for " + work.name(), FormatDays(days),
                range.Of(days, FormatDays) + ", by the expected error", width);
  if (dollars == 0) return cards;
  return cards + Card("Cost of " + work.name(), FormatDollars(dollars),
                      absl::StrCat(range.Of(dollars, FormatDollars), ", at ",
                                   FormatDollars(row.price()), " a device-hour"),
                      width);
}

Markup Cards(const v1::Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const v1::Search& search = plan.search();
  return Tag(
      "dl.cards",
      UnitCards(plan) + Card("Step time", FormatSeconds(cost.step_seconds()), "predicted") +
          Card("Peak memory", Bytes(cost.peak_memory_bytes()),
               absl::StrCat(!FitsOnHost(cost) ? "does not fit on the host; the device has "
                                              : (Fits(cost) ? "fits in " : "does not fit in "),
                            Bytes(cost.memory_limit_bytes())),
               Fits(cost) ? "" : ".bad") +
          (search.has_proved_gap()
               ? Card("Gap to the bound", Percent(search.proved_gap()),
                      plan.status() == v1::Plan::STATUS_OPTIMAL
                          ? "optimal in what was searched"
                          : "no step is below " + FormatSeconds(search.lower_bound_seconds()))
               : Card("Gap to the bound", "none", "no search bounded its step")) +
          Card("Expected error",
               absl::StrFormat("%.0f%%", std::ceil(100 * plan.accuracy().expected_error())),
               plan.accuracy().measured() ? "measured on real runs" : "assumed, not measured"));
}

Markup TimeBreakdown(const v1::Cost& cost) {
  constexpr double kWorthShowing = 0.0005;
  Markup bars;
  std::vector<std::pair<std::string, std::string>> legend;
  for (const auto& [colour, name, seconds] :
       {std::tuple("forward", "compute", cost.compute_seconds() - cost.host_seconds()),
        std::tuple("update", "waiting for the host", cost.host_seconds()),
        std::tuple("waiting", "exposed communication", cost.exposed_communication_seconds()),
        std::tuple("idle", "pipeline bubbles", cost.bubble_seconds())}) {
    if (seconds <= kWorthShowing * cost.step_seconds()) continue;
    bars += Bar(colour, seconds / cost.step_seconds());
    legend.emplace_back(colour, absl::StrCat(name, " ", FormatSeconds(seconds)));
  }
  return Tag("div.bar.tall", bars) + Legend(legend);
}

Markup Baselines(const char* title, const v1::Plan& plan,
                 const google::protobuf::RepeatedPtrField<v1::Baseline>& others) {
  if (others.empty()) return {};
  const v1::Cost& cost = plan.cost();
  double longest = cost.step_seconds();
  for (const v1::Baseline& each : others) {
    longest = std::max(longest, each.step_seconds());
  }
  std::vector<std::vector<Markup>> rows;
  const auto add = [&](const Markup& name, const std::string& layout, double seconds, int64_t bytes,
                       bool fits, const char* colour) {
    const double ratio = seconds > 0 ? seconds / cost.step_seconds() : 1;
    rows.push_back({name + Tag("small", layout),
                    Tag("div.bar", Bar(fits ? colour : "idle", seconds / longest)),
                    FormatSeconds(seconds), absl::StrFormat("%.3f×", ratio),
                    Percent(cost.mfu() / ratio), Bytes(bytes),
                    fits ? "fits" : Tag("span.bad", "does not fit")});
  };
  add(Tag("b", "this plan"), plan.layout(), cost.step_seconds(), cost.peak_memory_bytes(),
      Fits(cost), "forward");
  for (const v1::Baseline& each : others) {
    add(each.name(), each.layout(), each.step_seconds(), each.peak_memory_bytes(), each.fits(),
        "plain");
  }
  return Tag("h3", title) +
         Table({"Plan", "Step time", "", "Ratio", "MFU", "Peak memory", ""}, rows, "llrrrr");
}

}  // namespace

Markup StatusSection(const Report& report) {
  const v1::Plan& plan = report.plan;
  const auto fact = [](const std::string& name, const std::string& text) {
    return Tag("div", Tag("dt", name) + Tag("dd", text));
  };
  Markup facts = fact("mesh", FormatMesh(plan.mesh()));
  for (const auto& [name, text] : FactsOfStep(plan)) facts += fact(name, text);
  // The one baseline of a trainer's search is the plan itself.
  const bool for_trainer = plan.has_search() && !plan.trainer().empty();
  Markup warnings;
  for (const std::string& warning : plan.warnings()) warnings += Tag("li", warning);
  return Cards(plan) + Tag("dl.facts", facts) + TimeBreakdown(plan.cost()) +
         (plan.warnings().empty() ? Markup()
                                  : Tag("ul.warnings", warnings, {{"aria-label", "Warnings"}})) +
         Baselines("The best of each trainer, under its own costs", plan, plan.trainers()) +
         (for_trainer ? Markup()
                      : Baselines("Baselines, under the same cost model", plan, plan.baselines())) +
         Tag("p.note", "The expected error: " + plan.accuracy().basis() + ".");
}

}  // namespace shardwright
