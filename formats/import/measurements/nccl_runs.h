// From runs of nccl-tests, however they were saved, to timings.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/measurements/nccl_kind.h"
#include "formats/import/measurements/nccl_ranks.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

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
