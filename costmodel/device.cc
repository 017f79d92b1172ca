#include "costmodel/device.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

constexpr double kGiB = 1 << 30;

struct Row {
  std::string_view name;
  // From the data sheets.
  double gib, memory_gbps, f32_tflops, f16_tflops, f8_tflops, link_gbps, nic_gbit;
  // From tools/fit_devices.py. docs/cost-model.md says which ones had no measurement.
  double matmul, attention, memory, launch_us, link, switch_reduction, link_us;
};

// clang-format off
constexpr Row kRows[] = {
  // name       GiB  GB/s  f32    f16   f8    link NIC   matmul attn  mem   launch link  switch us
  {"V100-16GB", 16,  900,  15.7,  125,  125,  150, 12.5, 0.80,  0.30, 0.85, 5.0,   0.85, 0,     4.0},
  {"V100-32GB", 32,  900,  15.7,  125,  125,  150, 12.5, 0.80,  0.30, 0.85, 5.0,   0.85, 0,     4.0},
  {"A100-40GB", 40,  1555, 19.5,  312,  312,  300, 50,   0.79,  0.63, 0.80, 4.2,   0.68, 0,     3.4},
  {"A100-80GB", 80,  2039, 19.5,  312,  312,  300, 200,  0.79,  0.63, 0.80, 4.2,   0.68, 0,     3.4},
  {"H100",      80,  3350, 67,    989,  1979, 450, 400,  0.74,  0.57, 0.84, 2.9,   0.75, 0.57,  2.6},
  {"H200",      141, 4800, 67,    989,  1979, 450, 400,  0.69,  0.57, 0.79, 2.7,   0.73, 0.57,  2.8},
  {"B200",      180, 7700, 80,    2250, 4500, 900, 400,  0.63,  0.51, 0.79, 1.9,   0.66, 0.42,  4.5},
  {"MI300X",    192, 5300, 163.4, 1307, 2610, 448, 400,  0.46,  0.30, 0.70, 4.0,   0.70, 0,     5.0},
};
// clang-format on

// Large collectives between H100 nodes reach 0.95 of the cards' rate; small ones between A100 nodes
// take some 20 microseconds more each way than within one.
constexpr double kNetworkEfficiency = 0.95;
constexpr double kNetworkLatencySeconds = 20e-6;

// A100, H100 and B200 all give 0.70 to 0.72.
constexpr double kPairFactor = 0.72;

KnownDevice FromRow(const Row& row) {
  return {.device = {.name = std::string(row.name),
                     .memory_bytes = row.gib * kGiB,
                     .memory_bytes_per_second = row.memory_gbps * 1e9,
                     .f32_flops = row.f32_tflops * 1e12,
                     .f16_flops = row.f16_tflops * 1e12,
                     .f8_flops = row.f8_tflops * 1e12,
                     .matmul_efficiency = row.matmul,
                     .attention_efficiency = row.attention,
                     .memory_efficiency = row.memory,
                     .launch_seconds = row.launch_us * 1e-6},
          .node = {row.link_gbps * 1e9, row.link_us * 1e-6, row.link, row.switch_reduction,
                   kPairFactor},
          .network = {row.nic_gbit * 1e9 / 8, kNetworkLatencySeconds, kNetworkEfficiency},
          .has_bf16 = !row.name.starts_with("V100"),
          .measured = row.name != "MI300X"};
}

}  // namespace

double Device::PeakFlops(DType dtype) const {
  switch (DTypeBytes(dtype)) {
    case 1:
      return f8_flops;
    case 2:
      return f16_flops;
    case 4:
      return f32_flops;
    default:
      return f32_flops / 2;
  }
}

double Device::UsableBytes() const {
  // A very small device would otherwise be all reserve.
  return std::max(memory_bytes * (1 - reserve_share) - reserve_bytes, memory_bytes / 2);
}

const std::vector<KnownDevice>& KnownDevices() {
  static const absl::NoDestructor<std::vector<KnownDevice>> kDevices([] {
    std::vector<KnownDevice> devices;
    for (const Row& row : kRows) devices.push_back(FromRow(row));
    return devices;
  }());
  return *kDevices;
}

absl::StatusOr<KnownDevice> FindDevice(std::string_view name) {
  std::vector<std::string> names;
  for (const KnownDevice& known : KnownDevices()) {
    if (Keyword(known.device.name) == Keyword(name)) return known;
    names.push_back(known.device.name);
  }
  return BadInput("unknown device ", Quote(name), "; use one of ", QuoteList(names, 50),
                  ", or describe it in a cluster file");
}

}  // namespace shardwright
