// What the two readers of nccl-tests share: the parts of a run, and the way from runs to timings.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/measurements/read.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

inline constexpr double kBandwidthTolerance = 0.02;

// One row of a table.
struct NcclRow {
  // Which results were checked. alltoall and sendrecv never check those in place.
  enum class Checks : uint8_t { kNone, kOutOfPlace, kBoth };

  int64_t bytes = 0;
  double seconds = 0;  // Out of place, as are the bandwidths.
  double bandwidth = 0, bus_bandwidth = 0;
  bool reduces = false;  // Its redop says so, which that of sendrecv does too.
  bool rooted = false;
  bool wrong = false;
  Checks checks = Checks::kNone;

  // How far printing may have moved a bandwidth: it keeps two decimals, or five digits.
  double rounding() const;
  // From its size and its time. Otherwise other output has garbled it, or the time is another's.
  bool BandwidthFollows() const;
  bool IsOfSameKindAs(const NcclRow& other) const;
};

std::optional<NcclRow> ParseRow(const Words& words);

// The place of the size in a line that starts as a row does, after any launcher's prefix.
std::optional<size_t> StartOfRow(const Words& words);

struct NcclRank {
  int rank = 0;
  int group = 0;  // NCCL_TESTS_SPLIT makes several, which run side by side.
  std::string host;
  int device = 0;
  std::string bus;  // The device's PCI address, or in old logs only the number of its bus.
};

struct NcclGroup {
  int64_t ranks = 0, nodes = 0;
  int64_t groups = 1;  // On its nodes, itself included.
};

// That of rank 0, which prints the table. There is a rank at least, and none is negative.
absl::StatusOr<NcclGroup> GroupOf(std::vector<NcclRank> ranks);

struct TestName {
  // Weakest first: any line that speaks of the program, its command line, and its own title.
  enum class Source : uint8_t { kMention, kCommand, kTitle };

  v1::Collective::Kind kind;  // Unspecified for those that the cost model has no use for.
  Source source;
};

std::optional<TestName> TestNamedBy(const Words& line);

struct TestSummary {
  NcclRow fastest;
  int64_t ranks;  // 0 if they are not listed.
  std::optional<TestName> name;
  std::string_view file_name;
  bool log_has_half_checked;
};

// Which test printed a table: by its name, and by what the table itself shows. The error says why
// the test is of no use. A guess adds a warning.
absl::StatusOr<v1::Collective::Kind> KindOfTest(const TestSummary& summary,
                                                std::set<std::string>& warnings);

struct NcclRun {
  std::optional<TestName> name;
  std::vector<NcclRank> ranks;
  std::string product;  // The name of its devices.
  std::vector<NcclRow> rows;
  bool host_times = false;  // -C 1: its times are the host's, for starting each collective.
  bool aggregated = false;  // -m: several collectives shared each start.
};

// `file_name` may say which test it was. A run or a row that is of no use is counted among the
// skipped lines, and it is an error if none is left.
absl::StatusOr<v1::Measurements> TimingsOf(const std::vector<NcclRun>& runs,
                                           std::string_view file_name, int64_t skipped_lines);

}  // namespace shardwright
