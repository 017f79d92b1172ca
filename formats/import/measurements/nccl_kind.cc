#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/measurements/nccl.h"

namespace shardwright {
namespace {

using Kind = v1::Collective::Kind;
using Source = TestName::Source;

constexpr Kind kUnused = v1::Collective::KIND_UNSPECIFIED;
constexpr Kind kAllReduce = v1::Collective::KIND_ALL_REDUCE;
constexpr Kind kSendRecv = v1::Collective::KIND_SEND_RECV;
constexpr Kind kReduceScatter = v1::Collective::KIND_REDUCE_SCATTER;
constexpr Kind kAllToAll = v1::Collective::KIND_ALL_TO_ALL;

struct Test {
  std::string_view name;
  Kind kind;
};

// Of two whose tables look alike, the more usual is first. So is a name that holds another.
constexpr Test kTests[] = {{"all_reduce_bias", kUnused},
                           {"all_gatherv", kUnused},
                           {"reduce_scatterv", kUnused},
                           {"alltoallv", kUnused},
                           {"bisection", kUnused},
                           {"all_reduce", kAllReduce},
                           {"sendrecv", kSendRecv},
                           {"reduce_scatter", kReduceScatter},
                           {"all_gather", v1::Collective::KIND_ALL_GATHER},
                           {"alltoall", kAllToAll},
                           {"broadcast", kUnused},
                           {"hypercube", kUnused},
                           {"scatter", kUnused},
                           {"gather", kUnused},
                           {"reduce", kUnused}};

bool Names(std::string_view text, const Test& test) {
  return absl::StrContains(Keyword(text), Keyword(test.name));
}

// For a word such as "./build/alltoall_perf" or "alltoall_perf_mpi".
const Test* ProgramIn(std::string_view word) {
  word = word.substr(word.rfind('/') + 1);
  if (!word.ends_with("_perf") &&
      (!absl::StrContains(word, "_perf_") || absl::StrContains(word, '.'))) {
    return nullptr;
  }
  const auto* test = std::ranges::find_if(kTests, [&](const Test& t) { return Names(word, t); });
  return test == std::end(kTests) ? nullptr : test;
}

// Whether the bus bandwidth is that of the kind, give or take rounding and a share `tolerance`.
bool BusAgrees(Kind kind, const TestSummary& summary, double tolerance) {
  const NcclRow& row = summary.fastest;
  const double passes = kind == kAllReduce ? 2 : 1;
  const double slack = (1 + passes) * row.rounding() + tolerance * row.bus_bandwidth;
  if (kind == kSendRecv) return std::abs(row.bus_bandwidth - row.bandwidth) <= slack;
  const double limit = passes * row.bandwidth;
  if (summary.ranks == 0) {
    return row.bus_bandwidth >= limit / 2 - slack && row.bus_bandwidth <= limit + slack;
  }
  return std::abs(row.bus_bandwidth - limit * (1 - 1 / static_cast<double>(summary.ranks))) <=
         slack;
}

bool RedopAgrees(Kind kind, const NcclRow& row) {
  return kind == kSendRecv || row.reduces == (kind == kAllReduce || kind == kReduceScatter);
}

absl::Status Unused() { return BadInput("it is of a kind that plans do not use"); }
absl::Status WrongBus() {
  return BadInput("its bus bandwidth is not that of its kind and its ranks");
}

absl::StatusOr<Kind> KindOfTable(const TestSummary& summary, std::set<std::string>& warnings) {
  const NcclRow& row = summary.fastest;
  if (row.rooted) return Unused();
  const bool half_checked = row.checks == NcclRow::Checks::kOutOfPlace;
  std::vector<Test> possible;
  for (const Test& test : kTests) {
    if (test.kind != kUnused && RedopAgrees(test.kind, row) && BusAgrees(test.kind, summary, 0)) {
      possible.push_back(test);
    }
  }
  if (possible.empty()) return WrongBus();
  const auto prefer = [&](auto is_likely) {
    if (std::ranges::none_of(possible, is_likely)) return;
    std::erase_if(possible, [&](const Test& test) { return !is_likely(test); });
  };
  if (summary.log_has_half_checked && row.checks != NcclRow::Checks::kNone) {
    prefer([&](const Test& test) {
      return half_checked == (test.kind == kAllToAll || test.kind == kSendRecv);
    });
  }
  prefer([&](const Test& test) { return Names(summary.file_name, test); });
  // With neither a redop nor that mark, it may as well be hypercube.
  if (possible[0].kind == kSendRecv && !row.reduces && !half_checked &&
      !Names(summary.file_name, possible[0])) {
    return BadInput("it has no name, and its table does not show its kind");
  }
  if (possible.size() == 1) return possible[0].kind;
  const auto is_mentioned = [&](const Test& test) {
    return summary.name && summary.name->kind == test.kind;
  };
  std::ranges::stable_partition(possible, is_mentioned);
  if (row.checks == NcclRow::Checks::kNone && !is_mentioned(possible[0])) {
    return BadInput("it has no name, and may be ", possible[0].name, " or ", possible[1].name,
                    "; say which in the file's name");
  }
  warnings.insert(absl::StrCat("a test has no name, and was taken for ", possible[0].name,
                               "; if it is ", possible[1].name, ", say so in the file's name"));
  return possible[0].kind;
}

}  // namespace

std::optional<TestName> TestNamedBy(const Words& line) {
  if (std::ranges::count(line, "concluded:") > 0) return std::nullopt;
  std::optional<TestName> name;
  for (size_t i = 0; i < line.size(); ++i) {
    const Test* test = ProgramIn(line[i]);
    const std::string_view before = i > 0 ? std::string_view(line[i - 1]) : "";
    if (test == nullptr || before == ">" || before == "-o") continue;  // It is being built.
    if (before == "starting:") return TestName{test->kind, Source::kTitle};
    if (name && name->kind != test->kind) return std::nullopt;  // A list of programs.
    const bool has_flags = i + 1 < line.size() && line[i + 1].starts_with('-');
    name = {test->kind, has_flags ? Source::kCommand : Source::kMention};
  }
  return name;
}

absl::StatusOr<Kind> KindOfTest(const TestSummary& summary, std::set<std::string>& warnings) {
  if (!summary.name || summary.name->source == Source::kMention) {
    return KindOfTable(summary, warnings);
  }
  const Kind kind = summary.name->kind;
  if (kind == kUnused) return Unused();
  const bool agrees = BusAgrees(kind, summary, kBandwidthTolerance);
  if (summary.name->source == Source::kTitle) {
    if (!agrees) return WrongBus();
    return kind;
  }
  // A command may have failed, and the table be that of the next.
  if (!agrees || !RedopAgrees(kind, summary.fastest)) return KindOfTable(summary, warnings);
  return kind;
}

}  // namespace shardwright
