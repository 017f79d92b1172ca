// Tells which of the nccl-tests printed a table: by its name, and by what the table itself shows.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/import/measurements/lines.h"
#include "formats/import/measurements/nccl_row.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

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

// The error says why the test is of no use. A guess adds a warning.
absl::StatusOr<v1::Collective::Kind> KindOfTest(const TestSummary& summary,
                                                std::set<std::string>& warnings);

}  // namespace shardwright
