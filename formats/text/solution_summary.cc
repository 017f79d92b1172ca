#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "formats/text/summaries.h"

namespace shardwright {

std::string Summarize(const v1::Solution& solution) {
  std::string text = absl::StrCat(
      "Problem:     ", solution.problem_name().empty() ? "" : Quote(solution.problem_name()) + ", ",
      FormatCount(solution.node_count()), " nodes, ", FormatCount(solution.edge_count()),
      " edges\nStatus:      ");
  if (solution.status() == v1::Solution::STATUS_INFEASIBLE) {
    absl::StrAppend(&text, "infeasible\n");
  } else {
    absl::StrAppend(&text,
                    solution.status() == v1::Solution::STATUS_OPTIMAL
                        ? "optimal"
                        : absl::StrFormat("feasible, gap %.3g%%", 100 * solution.gap()),
                    "\nCost:        ", Printable(solution.cost()),
                    "\nLower bound: ", Printable(solution.lower_bound()), "\n");
  }
  return absl::StrCat(text, "Time:        ", FormatSeconds(solution.wall_seconds()), "\n[",
                      absl::StrJoin(solution.assignment(), ", "), "]\n");
}

std::string DescribeProgress(const v1::Solution& solution) {
  return absl::StrFormat("%7.2f s  cost %s  bound %s  gap %.3g%%", solution.wall_seconds(),
                         Printable(solution.cost()), Printable(solution.lower_bound()),
                         100 * solution.gap());
}

}  // namespace shardwright
