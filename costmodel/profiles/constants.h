// The constants of devices, links and runtimes, by the names that they have in a cluster file.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/types/span.h"
#include "costmodel/hardware/device.h"
#include "costmodel/hardware/runtime.h"

namespace shardwright {

// The timings that a constant is fitted to.
enum class Evidence : uint8_t { kNone, kKernels, kCollectives, kSteps };

template <typename Own>
struct Constant {
  std::string_view field;
  double Own::* member;
  double unit;
  double least, most;
  Evidence evidence = Evidence::kNone;
  double spread = 0;  // How far its logarithm may be expected to move in a fit.
};

template <typename Own>
struct BoolSetting {
  std::string_view field;
  bool Own::* member;
};

// For Device, Link and Runtime.
template <typename Own>
absl::Span<const Constant<Own>> ConstantsOf();
template <typename Own>
absl::Span<const BoolSetting<Own>> BoolSettingsOf();

}  // namespace shardwright
