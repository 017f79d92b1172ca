// One row of a table of nccl-tests.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/import/measurements/lines.h"

namespace shardwright {

inline constexpr double kBandwidthTolerance = 0.02;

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

}  // namespace shardwright
