#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "formats/text/plan_settings.h"
#include "formats/text/plan_terms.h"
#include "formats/text/summaries.h"
#include "formats/text/table.h"
#include "formats/text/units.h"

namespace shardwright {
namespace {

std::string Signed(double seconds) {
  constexpr double kLeastShown = 5e-8;
  return std::abs(seconds) < kLeastShown
             ? "0"
             : (seconds > 0 ? "+" : "-") + FormatSeconds(std::abs(seconds));
}

std::string Relative(double after, double before) {
  return before > 0 ? absl::StrFormat("%+.1f%%", 100 * (after / before - 1)) : "";
}

std::string ForShell(std::string_view word) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-=,+_", c); };
  if (std::ranges::all_of(word, plain)) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::string Limit(const v1::Explanation& explanation) {
  switch (explanation.limit()) {
    case v1::Explanation::LIMIT_LINK:
      return absl::StrCat("communication over the link ", Quote(explanation.link()));
    case v1::Explanation::LIMIT_MEMORY:
      return Fits(explanation.cost()) ? "memory, which forces a slower plan"
                                      : "memory: the plan does not fit";
    case v1::Explanation::LIMIT_BUBBLES:
      return "the pipeline's bubbles";
    case v1::Explanation::LIMIT_HOST:
      return "the host, which cannot launch kernels fast enough";
    default:
      return "compute";
  }
}

std::string SummarizeWhole(const v1::Explanation& explanation, const v1::Plan& plan) {
  const v1::Cost& cost = explanation.cost();
  const double step = cost.step_seconds();
  std::vector<std::string> shares;
  for (const auto& [name, seconds] :
       {std::pair("compute", cost.compute_seconds() - cost.host_seconds()),
        std::pair("exposed communication", cost.exposed_communication_seconds()),
        std::pair("bubbles", cost.bubble_seconds()),
        std::pair("waiting for the host", cost.host_seconds())}) {
    if (seconds > step / 2000) shares.push_back(absl::StrCat(name, " ", Percent(seconds / step)));
  }
  std::vector<TextRow> rows;
  for (const v1::Explanation::Remedy& remedy : explanation.remedies()) {
    rows.push_back({remedy.change(), FormatSeconds(remedy.step_seconds()),
                    Relative(remedy.step_seconds(), step),
                    remedy.searched() ? "a new search" : "the same plan"});
  }
  const int64_t cache = cost.memory().allocator_bytes();
  std::vector<TextRow> facts = {
      {"step time", absl::StrCat(FormatSeconds(step), " predicted: ", absl::StrJoin(shares, ", "))},
      {"peak memory",
       absl::StrCat(Bytes(cost.peak_memory_bytes()), " of ", Bytes(cost.memory_limit_bytes()),
                    cache > 0 ? ", with " + Bytes(cache) + " of the allocator's cache" : "")}};
  for (const auto& [name, text] : FactsOfStep(plan)) facts.push_back({name, text});
  return absl::StrCat("This job is limited by ", Limit(explanation), ".\n",
                      FormatTable(AfterUnits(plan, facts)),
                      Section("What would help most, as predicted", rows, "lrr"));
}

std::string SummarizeAlternatives(const v1::Explanation& explanation) {
  const double step = explanation.alternatives(0).cost().step_seconds();
  std::vector<TextRow> rows;
  std::string repeats;
  for (const v1::Explanation::Alternative& each : explanation.alternatives()) {
    const v1::Cost& cost = each.cost();
    rows.push_back({each.layout(), FormatSeconds(cost.step_seconds()),
                    each.chosen() ? "chosen" : Relative(cost.step_seconds(), step),
                    Bytes(cost.peak_memory_bytes()), Fits(cost) ? "" : "does not fit"});
    if (each.chosen()) continue;
    repeats += " ";
    for (const std::string& flag : each.flags()) repeats += " " + Printable(ForShell(flag));
    repeats += "\n";
  }
  return absl::StrCat(
      "Layouts of ", Quote(explanation.subject()), " on the mesh ",
      Printable(FormatMesh(explanation.mesh())),
      ", each with the rest of the plan searched again\n", FormatTable(rows, "lrrr"),
      repeats.empty() ? "\nNo other layout can hold on this mesh.\n"
                      : "\nTo repeat a search, give `plan` the job's flags and\n" + repeats);
}

// For each name, the change that most of its layers have.
std::string CommonestChanges(const v1::Difference::Part& part) {
  std::map<std::string, std::vector<const v1::Difference::Change*>> by_name;
  for (const v1::Difference::Change& each : part.changes()) by_name[each.name()].push_back(&each);
  std::string text;
  for (const auto& [name, changes] : by_name) {
    const auto* commonest = std::ranges::max(changes, {}, &v1::Difference::Change::count);
    int all = 0;
    for (const auto* each : changes) all += each->count();
    std::string_view label = name;
    if (!absl::ConsumePrefix(&label, part.name() + ".") && name == part.name()) label = "operands";
    absl::StrAppendFormat(&text, "%16s%s: %s  =>  %s%s\n", "", Printable(label),
                          Printable(commonest->before()), Printable(commonest->after()),
                          changes.size() > 1 ? absl::StrCat("  (", commonest->count(), " of the ",
                                                            all, " that differ)")
                                             : "");
  }
  return text;
}

std::string DescribeEdits(const v1::Difference& difference) {
  if (difference.edits().empty()) return "";
  std::string text =
      absl::StrCat("\nWhat to change", difference.trainer().empty() ? "" : " for ",
                   Printable(difference.trainer()),
                   ", in this order, and what each edit does to the step after those before it\n");
  for (const v1::Difference::Edit& edit : difference.edits()) {
    absl::StrAppendFormat(&text, "  %10s  %s  =>  %s: then %s and %s%s\n",
                          Signed(-edit.gain_seconds()),
                          edit.before().empty() ? "the default" : Printable(edit.before()),
                          edit.after().empty() ? "the default" : Printable(edit.after()),
                          FormatSeconds(edit.step_seconds()), Bytes(edit.peak_memory_bytes()),
                          edit.fits() ? "" : ", which DOES NOT FIT");
    if (difference.trainer().empty()) continue;
    for (const auto& [verb, settings] :
         {std::pair("remove", &edit.remove()), std::pair("add", &edit.add())}) {
      for (const std::string& each : *settings) {
        absl::StrAppendFormat(&text, "%16s%-8s%s\n", "", verb, Printable(each));
      }
    }
    if (edit.remove().empty() && edit.add().empty()) {
      absl::StrAppendFormat(&text, "%16sno setting states this, so your program must\n", "");
    }
  }
  return text;
}

}  // namespace

std::string Summarize(const v1::Explanation& explanation, const v1::Plan& plan) {
  return explanation.subject().empty()
             ? SummarizeWhole(explanation, plan)
             : absl::StrCat(Printable(Title(plan)), "\n", FormatTable(AfterUnits(plan, {})), "\n",
                            SummarizeAlternatives(explanation));
}

std::string Summarize(const v1::Difference& difference) {
  constexpr int kMostParts = 16;
  const v1::Cost& before = difference.before();
  const v1::Cost& after = difference.after();
  const auto memory = [](const v1::Cost& cost) {
    return Bytes(cost.peak_memory_bytes()) + (Fits(cost) ? "" : " (does not fit)");
  };
  std::vector<TextRow> rows = {
      {"step time", FormatSeconds(before.step_seconds()), "->", FormatSeconds(after.step_seconds()),
       Relative(after.step_seconds(), before.step_seconds())},
      {"peak memory", memory(before), "->", memory(after),
       Relative(static_cast<double>(after.peak_memory_bytes()),
                static_cast<double>(before.peak_memory_bytes()))}};
  const auto add_bytes = [&](const char* name, int64_t first, int64_t second) {
    if (first != second) rows.push_back({name, Bytes(first), "->", Bytes(second)});
  };
  add_bytes("allocator's cache", before.memory().allocator_bytes(),
            after.memory().allocator_bytes());
  add_bytes("host memory", before.host_memory_bytes(), after.host_memory_bytes());
  for (const v1::Difference::Change& each : difference.settings()) {
    rows.push_back({each.name(), each.before(), "->", each.after()});
  }
  std::string parts;
  int shown = 0;
  int others = 0;
  double rest = 0;
  for (const v1::Difference::Part& part : difference.parts()) {
    const double seconds = part.after_seconds() - part.before_seconds();
    if (seconds == 0 && (part.changes().empty() || !difference.edits().empty())) continue;
    if (++shown > kMostParts) {
      ++others;
      rest += seconds;
      continue;
    }
    absl::StrAppendFormat(&parts, "  %10s  %s\n", Signed(seconds), Printable(part.name()));
    if (difference.trainer().empty()) parts += CommonestChanges(part);
  }
  if (others > 0) {
    absl::StrAppendFormat(&parts, "  %10s  %d smaller parts; --json has them all\n", Signed(rest),
                          others);
  }
  const bool same = parts.empty() && difference.settings().empty();
  return absl::StrCat(
      "From the first to the second, as predicted\n", FormatTable(rows),
      same ? "\nThe plans are the same.\n" : "", DescribeEdits(difference),
      parts.empty() ? ""
      : !difference.trainer().empty()
          ? "\nWhere the time differs, by its cause\n"
          : "\nWhat each change costs in a step. Layouts read FIRST => SECOND, and an "
            "operator's as\nINPUTS -> OUTPUTS; * is gathered again for backward.\n",
      parts);
}

}  // namespace shardwright
