#include "costmodel/profiles/devices.h"

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/profiles/fitted.h"

namespace shardwright {
namespace {

constexpr double kGiB = 1 << 30;

struct DataSheet {
  std::string_view name, profile;
  double gib, memory_gbps, f32_tflops, f16_tflops, f8_tflops, processors;
  double link_gbps, nic_gbit, nvlink_gbps, pcie_gbps;
  bool switch_sums;
  double peers;
};

// A TPU's link is one ring of its torus, both ways round. An MI300X or an Ascend has a link to each
// of seven others. The fp32 rates of the last three, and the Ascend's links, are assumed.
// clang-format off
constexpr DataSheet kDataSheets[] = {
  // name         profile GiB  GB/s  f32    f16    f8     SMs  link NIC   NVLink PCIe switch peers
  {"V100-16GB",   "V100", 16,  900,  15.7,  125,   125,   80,  150, 12.5, 25,    16,  false, 0},
  {"V100-32GB",   "V100", 32,  900,  15.7,  125,   125,   80,  150, 12.5, 25,    16,  false, 0},
  {"A100-40GB",   "A100", 40,  1555, 19.5,  312,   312,   108, 300, 50,   25,    32,  false, 0},
  {"A100-80GB",   "A100", 80,  2039, 19.5,  312,   312,   108, 300, 200,  25,    32,  false, 0},
  {"H100",        "H100", 80,  3350, 67,    989,   1979,  132, 450, 400,  25,    64,  true,  0},
  {"H200",        "H200", 141, 4800, 67,    989,   1979,  132, 450, 400,  25,    64,  true,  0},
  {"B200",        "B200", 180, 7700, 80,    2250,  4500,  148, 900, 400,  50,    64,  true,  0},
  {"MI300X",      "",     192, 5300, 163.4, 1307,  2610,  304, 448, 400,  0,     64,  false, 7},
  {"TPU-v4",      "",     32,  1200, 46,    275,   275,   8,   90,  720,  0,     16,  false, 2},
  {"TPU-v5p",     "",     95,  2760, 76,    459,   459,   8,   180, 1440, 0,     32,  false, 2},
  {"Ascend-910B", "",     64,  1600, 88,    353.9, 353.9, 24,  196, 200,  0,     64,  false, 7},
};
// clang-format on

// Its best measured product reaches 668 of 1,307 TFLOP/s, where the others reach 0.8 of their peak.
constexpr double kMi300xShare = 0.65;

KnownDevice FromDataSheet(const DataSheet& sheet) {
  KnownDevice known = UnknownDevice(std::string(sheet.name));
  Device& device = known.device;
  device.memory_bytes = sheet.gib * kGiB;
  device.memory_bytes_per_second = sheet.memory_gbps * 1e9;
  device.f32_flops = sheet.f32_tflops * 1e12;
  device.f16_flops = sheet.f16_tflops * 1e12;
  device.f8_flops = sheet.f8_tflops * 1e12;
  device.processors = sheet.processors;
  if (sheet.f8_tflops == sheet.f16_tflops) device.f8_factor = 1;
  if (sheet.name == "MI300X") {
    device.matmul_efficiency *= kMi300xShare;
    device.attention_efficiency *= kMi300xShare;
  }
  known.node.bytes_per_second = sheet.link_gbps * 1e9;
  known.node.switch_reduction_efficiency = sheet.switch_sums ? known.node.efficiency * 0.8 : 0;
  known.node.peers = sheet.peers;
  if (sheet.peers > 0) known.node.pair_factor = 1;  // Two devices can fill their one link.
  known.network.bytes_per_second = sheet.nic_gbit * 1e9 / 8;
  known.nvlink_bytes_per_second = sheet.nvlink_gbps * 1e9;
  known.pcie_bytes_per_second = sheet.pcie_gbps * 1e9;
  known.has_bf16 = sheet.profile != "V100";
  known.measured = !sheet.profile.empty();
  if (!known.measured) return known;
  device.profile = sheet.profile;
  ApplyFitted(device.profile, device);
  ApplyFitted(device.profile + " node", known.node);
  ApplyFitted(device.profile + " network", known.network);
  return known;
}

// From the start of a word, since a GH200 is no H200; and an A1000 is no A100.
bool NamesFamily(std::string_view product, const std::string& family) {
  for (size_t i = 0; i < product.size(); ++i) {
    if (i > 0 && absl::ascii_isalnum(product[i - 1])) continue;
    const std::string rest = Keyword(product.substr(i, 2 * family.size() + 2));
    if (rest.starts_with(family) && !rest.starts_with(family + "0")) return true;
  }
  return false;
}

}  // namespace

KnownDevice UnknownDevice(std::string name) {
  return {.device = {.name = name, .profile = std::move(name)},
          .node = {.latency_seconds = 3e-6, .pair_factor = 0.75, .start_seconds = 2e-6},
          .network = {.latency_seconds = 15e-6, .efficiency = 0.95, .start_seconds = 5e-6}};
}

const std::vector<KnownDevice>& KnownDevices() {
  static const absl::NoDestructor<std::vector<KnownDevice>> kDevices([] {
    std::vector<KnownDevice> devices;
    for (const DataSheet& sheet : kDataSheets) devices.push_back(FromDataSheet(sheet));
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

const KnownDevice* FindProduct(std::string_view product) {
  const std::string text = Keyword(product);
  const KnownDevice* found = nullptr;
  for (const KnownDevice& known : KnownDevices()) {
    if (!NamesFamily(product, Keyword(known.device.profile))) continue;
    // A part that states its memory is not the one with another size.
    const std::string size = absl::StrCat(known.device.memory_bytes / kGiB, "gb");
    if (found == nullptr || absl::StrContains(text, size)) found = &known;
  }
  return found;
}

}  // namespace shardwright
