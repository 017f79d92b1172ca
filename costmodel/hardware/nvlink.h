// Whether a node's links serve the kernels that need NVLink, such as DeepEP's.
#pragma once

namespace shardwright {

// In one direction, for each device. PCIe 5 has 64 GB/s, and the slowest known NVLink 150.
constexpr bool IsAsFastAsNvlink(double bytes_per_second) { return bytes_per_second >= 100e9; }

}  // namespace shardwright
