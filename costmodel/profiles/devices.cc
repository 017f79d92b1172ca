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
  std::string_view name;
  // Whose timings give its constants: those of kernels and collectives, and those of whole steps.
  std::string_view kernels, steps;
  double gib, memory_gbps, f32_tflops, f16_tflops, f8_tflops, f4_tflops, processors;
  double link_gbps, nic_gbit, nvlink_gbps, pcie_gbps;
  bool switch_sums;
  double peers;
};

// A TPU's link is one ring of its torus, both ways round. An MI300X or an Ascend has a link to each
// of seven others. The fp32 rates of the last three, and the Ascend's links, are assumed. GeForce
// rates are those with sums in fp32. The H100-96GB is a 500 W part with HBM2e.
// clang-format off
constexpr DataSheet kDataSheets[] = {
  // name         kernels steps        GiB  GB/s  f32    f16    f8     f4     SMs  link NIC   NVLink PCIe switch peers
  {"V100-16GB",   "V100", "V100",      16,  900,  15.7,  125,   125,   0,     80,  150, 12.5, 25,    16,  false, 0},
  {"V100-32GB",   "V100", "V100",      32,  900,  15.7,  125,   125,   0,     80,  150, 12.5, 25,    16,  false, 0},
  {"A100-40GB",   "A100", "A100",      40,  1555, 19.5,  312,   312,   0,     108, 300, 50,   25,    32,  false, 0},
  {"A100-80GB",   "A100", "A100",      80,  2039, 19.5,  312,   312,   0,     108, 300, 200,  25,    32,  false, 0},
  {"H100",        "H100", "H100",      80,  3350, 67,    989,   1979,  0,     132, 450, 400,  25,    64,  true,  0},
  {"H100-96GB",   "H100", "H100-96GB", 96,  2400, 67,    989,   1979,  0,     132, 450, 400,  25,    64,  true,  0},
  {"H200",        "H200", "H100",      141, 4800, 67,    989,   1979,  0,     132, 450, 400,  25,    64,  true,  0},
  {"B200",        "B200", "B200",      180, 7700, 80,    2250,  4500,  9000,  148, 900, 400,  50,    64,  true,  0},
  {"B300",        "B200", "B200",      270, 7700, 80,    2250,  4500,  13500, 148, 900, 800,  50,    64,  true,  0},
  {"GB200",       "B200", "B200",      186, 8000, 80,    2450,  4900,  9800,  152, 900, 400,  50,    64,  true,  0},
  {"GB300",       "B200", "GB300",     279, 8000, 80,    2450,  4900,  14700, 152, 900, 800,  50,    64,  true,  0},
  {"L4",          "",     "L4",        24,  300,  30.3,  121,   242,   0,     58,  32,  25,   0,     32,  false, 0},
  {"L40S",        "",     "L40S",      48,  864,  91.6,  362,   733,   0,     142, 32,  50,   0,     32,  false, 0},
  {"RTX4090",     "",     "RTX4090",   24,  1008, 82.6,  165.2, 330.3, 0,     128, 32,  10,   0,     32,  false, 0},
  {"RTX5090",     "",     "RTX5090",   32,  1792, 104.8, 209.5, 419,   1676,  170, 64,  10,   0,     64,  false, 0},
  {"MI300X",      "",     "MI300X",    192, 5300, 163.4, 1307,  2610,  0,     304, 448, 400,  0,     64,  false, 7},
  {"TPU-v4",      "",     "TPU-v4",    32,  1200, 46,    275,   275,   0,     8,   90,  720,  0,     16,  false, 2},
  {"TPU-v5p",     "",     "TPU-v5p",   95,  2760, 76,    459,   459,   0,     8,   180, 1440, 0,     32,  false, 2},
  {"Ascend-910B", "",     "Ascend-910B", 64, 1600, 88,   353.9, 353.9, 0,     24,  196, 200,  0,     64,  false, 7},
};
// clang-format on

// A Grace CPU serves two GPUs: half of its NVLink-C2C, and half of its memory's bandwidth.
constexpr double kGraceLink = 225e9, kGraceMemory = 190e9, kRackDevices = 72;
// Assumed: a little less than a DGX A100 has, which is 2 TB for eight devices of 80 GB.
constexpr double kHostMemoryRatio = 2.5, kMostHostGiB = 200;
// With no access to its peers' memory, a GeForce card sends through the host's: twice over PCIe.
constexpr double kThroughHost = 0.5;
// What a large product reaches of the peak, by llmq's timings: a GeForce card with sums in fp32 all
// but reaches it, and an L40S is held to 230 of 362 TFLOP/s by its power. An L4 is assumed alike.
constexpr double kGeForceEfficiency = 0.95, kPowerLimitedEfficiency = 0.64;
// The public timings of fp8 products include their casts, which a step counts apart.
constexpr double kTypicalF8StepFactor = 1.3;

// An unaligned product falls back on an older device's kernels. On Hopper that takes 3.5 times as
// long (m87-labs/kestrel, pull request 143), and Blackwell is assumed alike. An RTX 4090 drops from
// 156 to 110 TFLOP/s (pytorch/pytorch, issue 181718). A TPU's compiler pads every operand.
constexpr double kHopperUnaligned = 0.3, kAdaUnaligned = 0.7;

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
  device.f4_flops = sheet.f4_tflops * 1e12;
  device.processors = sheet.processors;
  device.host_link_bytes_per_second = sheet.pcie_gbps * 1e9;
  device.host_memory_bytes = std::min(kHostMemoryRatio * sheet.gib, kMostHostGiB) * kGiB;
  if (sheet.name.starts_with("GB")) {
    device.host_link_bytes_per_second = kGraceLink;
    device.host_memory_bytes_per_second = kGraceMemory;
    device.nvlink_domain = kRackDevices;
  }
  if (sheet.name.ends_with("B300")) device.softmax_depth /= 2;  // Twice the exponentials.
  if (sheet.name.starts_with("RTX")) {
    device.matmul_efficiency = kGeForceEfficiency;
    known.node.efficiency *= kThroughHost;
  }
  if (sheet.name.starts_with("L4")) device.matmul_efficiency = kPowerLimitedEfficiency;
  if (sheet.kernels.starts_with("H") || sheet.kernels.starts_with("B")) {
    device.unaligned_factor = kHopperUnaligned;
  }
  if (sheet.name.starts_with("RTX") || sheet.name.starts_with("L4")) {
    device.unaligned_factor = kAdaUnaligned;
  }
  if (sheet.name.starts_with("TPU")) device.unaligned_factor = 1;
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
  known.has_bf16 = sheet.kernels != "V100";
  known.kernels = sheet.kernels;
  if (known.measured()) {
    device.f8_step_factor = kTypicalF8StepFactor;
    ApplyFitted(known.kernels, device);
    ApplyFitted(known.kernels + " node", known.node);
    ApplyFitted(known.kernels + " network", known.network);
  }
  device.profile = sheet.steps;
  ApplyFitted(device.profile + " steps", device);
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

// A100 is one letter from H100, but is meant as a part of a name. Of two sizes, take the larger.
std::string_view LikelyMeant(std::string_view text) {
  constexpr size_t kShortest = 3;
  const std::string part = Keyword(text);
  std::string_view best;
  for (const DataSheet& sheet : kDataSheets) {
    if (part.size() < kShortest || !absl::StrContains(Keyword(sheet.name), part)) continue;
    if (best.empty() || sheet.name.size() <= best.size()) best = sheet.name;
  }
  if (!best.empty()) return best;
  const KnownDevice* product = FindProduct(text);
  return product != nullptr ? product->device.name : text;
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
                  ", or describe it in a cluster file", Suggestion(LikelyMeant(name), names));
}

const KnownDevice* FindProduct(std::string_view product) {
  const std::string text = Keyword(product);
  const KnownDevice* found = nullptr;
  for (const KnownDevice& known : KnownDevices()) {
    const std::string& name = known.device.name;
    const size_t family = name.ends_with("GB") ? name.rfind('-') : name.size();
    if (!NamesFamily(product, Keyword(name.substr(0, family)))) continue;
    // A part that states its memory is not the one with another size.
    const std::string size = absl::StrCat(known.device.memory_bytes / kGiB, "gb");
    if (found == nullptr || absl::StrContains(text, size)) found = &known;
  }
  return found;
}

}  // namespace shardwright
