#include "formats/import/local_cluster.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "costmodel/profiles/devices.h"

namespace shardwright {
namespace {

constexpr double kBytesInGiB = 1 << 30, kMiBInGiB = 1024;
// A driver reports up to this much less memory than the data sheet, which a plan's reserve covers.
constexpr double kReportedShare = 0.97;
// Assumed for a CPU rank: a few cores, loopback between ranks, and 10 Gbit/s between machines. Its
// memory is its share of the machine's, but enough to leave something beside a plan's reserve.
constexpr double kCpuTeraflops = 0.1, kCpuMemoryGbps = 10, kCpuLinkGbps = 1.25, kCpuLeastGiB = 4;
// The device that an unknown GPU is taken for, but for its memory.
constexpr std::string_view kPlainGpu = "L4";

// Parts that have the rates of a known device, but for their memory and perhaps their NVLink.
struct RelatedGpu {
  std::string_view product, device;
  double link_gbps;  // 0 if it is the device's own.
};
constexpr std::array<RelatedGpu, 3> kRelatedGpus = {
    {{"H800", "H100", 200}, {"A800", "A100-80GB", 200}, {"GH200", "H100", 0}}};

struct LocalGpu {
  std::string product;
  double gib = 0;
};

// The count in the first of these variables that has one. Slurm may put a type before it.
std::optional<int64_t> CountInEnvironment(std::initializer_list<const char*> names) {
  static const LazyRE2 kCount = {R"((?:.*:)?(\d+))"};
  for (const char* name : names) {
    const char* text = std::getenv(name);
    int64_t count = 0;
    if (text != nullptr && RE2::FullMatch(text, *kCount, &count) && count > 0) return count;
  }
  return std::nullopt;
}

std::vector<LocalGpu> InstalledGpus() {
  // NOLINTNEXTLINE(bugprone-command-processor): no part of the command comes from outside.
  FILE* pipe = popen(
      "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits 2>/dev/null", "r");
  if (pipe == nullptr) return {};
  // A GPU that shares the host's memory reports "[N/A]".
  static const LazyRE2 kLine = {R"(\s*([^,]+),\s*(?:(\d+)|\[N/A\]).*\s*)"};
  std::vector<LocalGpu> gpus;
  for (std::array<char, 512> line; std::fgets(line.data(), line.size(), pipe) != nullptr;) {
    std::string product, memory;
    if (!RE2::FullMatch(line.data(), *kLine, &product, &memory)) continue;
    double mib = 0;
    const bool stated = absl::SimpleAtod(memory, &mib);
    const double host = static_cast<double>(PermittedMemoryBytes()) / kBytesInGiB;
    gpus.push_back({Printable(product), stated ? mib / kMiBInGiB : host});
  }
  pclose(pipe);
  return gpus;
}

// CUDA's list ends at the first entry that names no device. A UUID is taken for the first GPU's.
std::vector<LocalGpu> VisibleGpus() {
  std::vector<LocalGpu> installed = InstalledGpus();
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr || installed.empty()) return installed;
  std::vector<LocalGpu> visible;
  for (const std::string_view entry : absl::StrSplit(listed, ',')) {
    size_t index = 0;
    const bool is_uuid = entry.starts_with("GPU-") || entry.starts_with("MIG-");
    if (!is_uuid && (!absl::SimpleAtoi(entry, &index) || index >= installed.size())) break;
    visible.push_back(installed[index]);
  }
  return visible;
}

// The "h100" of "h100:8" or "gpu:h100:8", if the allocation names a known device.
const KnownDevice* AllocatedDevice() {
  static const LazyRE2 kType = {R"((?:.*:)?([^:]+):\d+)"};
  for (const char* name : {"SLURM_GPUS_PER_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_TASK"}) {
    const char* text = std::getenv(name);
    if (std::string type; text != nullptr && RE2::FullMatch(text, *kType, &type)) {
      return FindProduct(type);
    }
  }
  return nullptr;
}

// On each of Slurm's `nodes`. A task may see only its own GPU, and a login node none.
absl::StatusOr<std::optional<int64_t>> AllocatedGpus(int64_t nodes) {
  std::optional<int64_t> all = CountInEnvironment({"SLURM_GPUS"});
  const std::optional<int64_t> here =
      CountInEnvironment({"SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"});
  if (!all && !here) {
    const std::optional<int64_t> each = CountInEnvironment({"SLURM_GPUS_PER_TASK"});
    if (!each) return std::nullopt;
    all = SaturatingProduct(*each, CountInEnvironment({"SLURM_NTASKS"}).value_or(nodes));
  }
  if (!all) return here;
  const int64_t share = *all / nodes;
  const bool in_step = std::getenv("SLURM_STEP_ID") != nullptr;  // Which may have fewer.
  const int64_t seen = here.value_or(share);
  if (*all % nodes == 0 && (seen == share || (in_step && seen < share))) return share;
  return BadInput("Slurm has spread ", *all, " GPUs unevenly over ", nodes,
                  " nodes; describe them, as in 1x8xH100+1x4xH100, or ask for --gpus-per-node");
}

struct LocalSize {
  int64_t per_node = 1, nodes = 1;
  bool allocated = false;  // It counts the GPUs that Slurm gave.
};

absl::StatusOr<LocalSize> SizeOfAllocation(int64_t gpus) {
  const std::optional<int64_t> nodes = CountInEnvironment({"SLURM_JOB_NUM_NODES", "SLURM_NNODES"});
  const std::optional<int64_t> ranks =
      CountInEnvironment({"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"});
  if (ranks) {
    // Unless the launcher says, ranks are spread over Slurm's nodes, or else fill nodes like this.
    const bool fills = gpus > 0 && *ranks % gpus == 0;
    const int64_t usual = nodes && *ranks % *nodes == 0 ? *ranks / *nodes : fills ? gpus : *ranks;
    const int64_t here = CountInEnvironment({"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                             "MV2_COMM_WORLD_LOCAL_SIZE"})
                             .value_or(usual);
    if (*ranks % here != 0) {
      return BadInput("the launcher has ", here, " of its ", *ranks,
                      " ranks on this node, so the nodes differ; describe them, as in "
                      "1x8xH100+1x4xH100");
    }
    return LocalSize{here, *ranks / here};
  }
  if (!nodes) return LocalSize{std::max<int64_t>(gpus, 1), 1};
  SW_ASSIGN_OR_RETURN(const std::optional<int64_t> allocated, AllocatedGpus(*nodes));
  if (allocated) return LocalSize{*allocated, *nodes, true};
  if (gpus == 0) {
    const int64_t tasks = CountInEnvironment({"SLURM_NTASKS"}).value_or(1);
    return LocalSize{std::max<int64_t>(tasks / *nodes, 1), *nodes};
  }
  return LocalSize{gpus, *nodes};
}

// Whatever their memory, which Slurm's names seldom give.
bool IsOfFamily(const LocalGpu& gpu, const KnownDevice& known) {
  const std::string& name = known.device.name;
  return absl::StrContains(Keyword(gpu.product), Keyword(name.substr(0, name.find('-'))));
}

void DescribeCpus(v1::Cluster& cluster) {
  const double share = static_cast<double>(PermittedMemoryBytes()) / kBytesInGiB /
                       static_cast<double>(cluster.levels(0).size());
  v1::Device& device = *cluster.mutable_device();
  device.set_name("CPU");
  device.set_memory_gib(std::max(share, kCpuLeastGiB));
  device.set_memory_gigabytes_per_second(kCpuMemoryGbps);
  device.set_f32_teraflops(kCpuTeraflops);
  device.set_synchronous(true);
  for (v1::Level& level : *cluster.mutable_levels()) level.set_gigabytes_per_second(kCpuLinkGbps);
  cluster.add_warnings(absl::StrCat(
      "nvidia-smi shows no GPU, so the device is assumed to be a CPU of typical speed; ",
      CountInEnvironment({"SLURM_JOB_NUM_NODES", "SLURM_NNODES"})
          ? "run this under srun if the nodes have GPUs, "
          : "",
      "name your devices instead of 'local', as in 8xH100, or calibrate a cluster file"));
}

absl::Status DescribeGpus(const std::vector<LocalGpu>& gpus, v1::Cluster& cluster) {
  const LocalGpu& gpu = *std::ranges::min_element(gpus, {}, &LocalGpu::gib);
  if (std::ranges::count(gpus, gpu.product, &LocalGpu::product) != std::ssize(gpus)) {
    cluster.add_warnings(absl::StrCat("this machine's GPUs differ; assumed that all are like its ",
                                      Quote(gpu.product), ", which has the least memory"));
  }
  v1::Device& device = *cluster.mutable_device();
  const KnownDevice* known = FindProduct(gpu.product);
  for (const auto& [product, like, link_gbps] : kRelatedGpus) {
    if (known != nullptr || !absl::StrContains(gpu.product, product)) continue;
    known = FindProduct(like);
    if (link_gbps > 0) cluster.mutable_levels(0)->set_gigabytes_per_second(link_gbps);
    cluster.add_warnings(absl::StrCat(
        Quote(gpu.product), " is no known device; assumed the rates of an ", like,
        link_gbps > 0 ? absl::StrCat(", with an NVLink of ", link_gbps, " GB/s") : ""));
  }
  if (const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
      listed != nullptr && absl::StartsWith(listed, "MIG-")) {
    cluster.add_warnings(
        "assumed that each MIG instance is a whole GPU; give its memory with --memory");
  }
  if (known == nullptr) {
    SW_ASSIGN_OR_RETURN(const KnownDevice plain, FindDevice(kPlainGpu));
    device.set_name(plain.device.name);
    device.set_memory_gib(gpu.gib);
    cluster.add_warnings(absl::StrCat(Quote(gpu.product), " is no known device; assumed the rates ",
                                      "of an ", kPlainGpu, ", with its own memory"));
    return absl::OkStatus();
  }
  device.set_name(known->device.name);
  const double share = gpu.gib * kBytesInGiB / known->device.memory_bytes;
  if (share < kReportedShare || share > 1 / kReportedShare) device.set_memory_gib(gpu.gib);
  if (absl::StrContainsIgnoreCase(gpu.product, "PCIe") || absl::StrContains(gpu.product, "NVL")) {
    v1::Level& node = *cluster.mutable_levels(0);
    node.set_gigabytes_per_second(known->pcie_bytes_per_second / 1e9);
    node.set_switch_reduction_efficiency(0);
    cluster.add_warnings(absl::StrCat("assumed that each ", Quote(gpu.product),
                                      " reaches the others only over PCIe, and computes like an ",
                                      known->device.name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Cluster> DescribeLocalCluster() {
  const std::vector<LocalGpu> gpus = VisibleGpus();
  SW_ASSIGN_OR_RETURN(const LocalSize size, SizeOfAllocation(std::ssize(gpus)));
  v1::Cluster cluster;
  cluster.add_levels()->set_size(size.per_node);
  if (size.nodes > 1) cluster.add_levels()->set_size(size.nodes);
  // After salloc this may be a login node, whose own GPUs are not those of the job.
  const bool elsewhere = gpus.empty() || std::getenv("SLURM_GPUS_ON_NODE") == nullptr;
  const KnownDevice* named = size.allocated && elsewhere ? AllocatedDevice() : nullptr;
  if (named != nullptr && (gpus.empty() || !IsOfFamily(gpus[0], *named))) {
    cluster.mutable_device()->set_name(named->device.name);
    cluster.add_warnings(
        absl::StrCat("the allocation's GPUs are not on this machine; assumed from Slurm's name for "
                     "them that each is an ",
                     named->device.name, "; under srun, nvidia-smi says"));
  } else if (gpus.empty() && size.allocated) {
    return BadInput(
        "Slurm has allocated ", size.per_node, " GPUs on each of ", size.nodes,
        " nodes, but nvidia-smi shows none here; run this under srun, or name them, as in ",
        size.nodes, "x", size.per_node, "xH100");
  } else if (gpus.empty()) {
    DescribeCpus(cluster);
  } else {
    SW_RETURN_IF_ERROR(DescribeGpus(gpus, cluster));
  }
  return cluster;
}

}  // namespace shardwright
