// From the ranks that nccl-tests lists to the group that its table is about.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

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

}  // namespace shardwright
