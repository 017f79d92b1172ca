#include "formats/convert/cluster.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "formats/version.h"

namespace shardwright {
namespace {

constexpr double kGiB = 1 << 30;
constexpr size_t kMaxLevels = 16;
// The largest node that the known devices' links are known to span.
constexpr int64_t kUsualNodeSize = 8;

// A number of the proto, and where it goes in our own type.
template <typename Own>
struct Figure {
  std::string_view field;
  double Own::* member;
  double unit;
  double least, most;
};

constexpr Figure<Device> kDeviceFigures[] = {
    {"memory_gib", &Device::memory_bytes, kGiB, 1e-9, 1e9},
    {"memory_gigabytes_per_second", &Device::memory_bytes_per_second, 1e9, 1e-6, 1e9},
    {"f32_teraflops", &Device::f32_flops, 1e12, 1e-9, 1e9},
    {"f16_teraflops", &Device::f16_flops, 1e12, 1e-9, 1e9},
    {"f8_teraflops", &Device::f8_flops, 1e12, 1e-9, 1e9},
    {"matmul_efficiency", &Device::matmul_efficiency, 1, 1e-3, 1},
    {"attention_efficiency", &Device::attention_efficiency, 1, 1e-3, 1},
    {"memory_efficiency", &Device::memory_efficiency, 1, 1e-3, 1},
    {"launch_microseconds", &Device::launch_seconds, 1e-6, 0, 1e7},
};

constexpr Figure<Link> kLinkFigures[] = {
    {"gigabytes_per_second", &Link::bytes_per_second, 1e9, 1e-6, 1e9},
    {"latency_microseconds", &Link::latency_seconds, 1e-6, 0, 1e7},
    {"efficiency", &Link::efficiency, 1, 1e-3, 1},
    {"switch_reduction_efficiency", &Link::switch_reduction_efficiency, 1, 0, 1},
};

absl::Status CheckRange(std::string_view field, double value, double least, double most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return BadInput(field, " is ", value, "; use a number from ", least, " to ", most);
}

// Copies the figures that are there, and returns the names of those that are not.
template <typename Own, size_t N>
absl::StatusOr<std::vector<std::string_view>> Read(const google::protobuf::Message& from,
                                                   const Figure<Own> (&figures)[N], Own& to) {
  std::vector<std::string_view> absent;
  for (const Figure<Own>& figure : figures) {
    const auto* field = from.GetDescriptor()->FindFieldByName(figure.field);
    if (!from.GetReflection()->HasField(from, field)) {
      absent.push_back(figure.field);
      continue;
    }
    const double value = from.GetReflection()->GetDouble(from, field);
    SW_RETURN_IF_ERROR(CheckRange(figure.field, value, figure.least, figure.most));
    to.*figure.member = value * figure.unit;
  }
  return absent;
}

template <typename Own, size_t N>
void Write(const Own& from, const Figure<Own> (&figures)[N], google::protobuf::Message& to) {
  for (const Figure<Own>& figure : figures) {
    to.GetReflection()->SetDouble(&to, to.GetDescriptor()->FindFieldByName(figure.field),
                                  from.*figure.member / figure.unit);
  }
}

// A device that we do not know starts from typical efficiencies and latencies, and no rates.
absl::StatusOr<KnownDevice> ReadDevice(const v1::Device& given, Warnings& warnings) {
  const absl::StatusOr<KnownDevice> found = FindDevice(given.name());
  KnownDevice known = found.value_or(
      KnownDevice{.device = {.name = given.name().empty() ? "custom" : given.name()}});
  Device& device = known.device;
  SW_ASSIGN_OR_RETURN(std::vector<std::string_view> absent,
                      At("device", Read(given, kDeviceFigures, device)));
  if (found.ok()) {
    if (!known.measured && !given.has_matmul_efficiency()) {
      warnings.push_back(device.name +
                         " has a data sheet but no kernel timings; its efficiencies are assumed");
    }
    return known;
  }
  if (absent.size() == std::size(kDeviceFigures)) return found.status();
  if (device.memory_bytes == 0 || device.memory_bytes_per_second == 0 ||
      device.f32_flops + device.f16_flops == 0) {
    return BadInput("device ", Quote(device.name), " is not a known one, so it needs memory_gib, ",
                    "memory_gigabytes_per_second, and f16_teraflops or f32_teraflops");
  }
  if (device.f16_flops == 0) device.f16_flops = device.f32_flops;
  if (device.f32_flops == 0) device.f32_flops = device.f16_flops / 16;  // As on an A100.
  if (device.f8_flops == 0) device.f8_flops = device.f16_flops;
  std::erase(absent, "f8_teraflops");
  if (!absent.empty()) {
    warnings.push_back(absl::StrCat("device ", Quote(device.name), ": assumed typical values for ",
                                    absl::StrJoin(absent, ", ")));
  }
  for (auto [link, typical] : {std::pair(&known.node, &KnownDevices()[0].node),
                               std::pair(&known.network, &KnownDevices()[0].network)}) {
    link->latency_seconds = typical->latency_seconds;
  }
  known.network.efficiency = KnownDevices()[0].network.efficiency;
  return known;
}

absl::Status AddLevel(const v1::Level& given, const KnownDevice& known, double nic_gbps,
                      Cluster& cluster) {
  const bool is_node = cluster.levels.empty();
  if (given.size() < 1) return BadInput("size is ", given.size(), "; the least is 1");
  if (SaturatingProduct(cluster.devices(), given.size()) > kMaxDevices) {
    return BadInput("the cluster is over the limit of ", FormatCount(kMaxDevices), " devices");
  }
  Level level{given.name(), given.size(), is_node ? known.node : known.network};
  if (level.name.empty()) level.name = is_node ? "node" : "network";
  SW_RETURN_IF_ERROR(Read(given, kLinkFigures, level.link).status());
  if (given.has_shared_gigabytes_per_second()) {
    SW_RETURN_IF_ERROR(
        CheckRange("shared_gigabytes_per_second", given.shared_gigabytes_per_second(), 1e-3, 1e9));
    level.link.bytes_per_second =
        given.shared_gigabytes_per_second() * 1e9 / static_cast<double>(cluster.devices());
  }
  const bool overridden = !is_node && nic_gbps > 0;
  if (overridden) level.link.bytes_per_second = nic_gbps * 1e9 / 8;
  const bool stated = overridden || given.bandwidth_case() != v1::Level::BANDWIDTH_NOT_SET;
  if (level.size > 1 && level.link.bytes_per_second == 0) {
    return BadInput("it needs gigabytes_per_second");
  }
  if (level.size > 1 && !stated && !is_node) {
    cluster.warnings.push_back(
        absl::StrCat("assumed a network of ", level.link.bytes_per_second * 8 / 1e9,
                     " Gbit/s a device; --nic-gbps or a cluster file gives yours"));
  }
  if (level.size > kUsualNodeSize && !stated && is_node) {
    cluster.warnings.push_back(absl::StrCat("assumed that all ", level.size,
                                            " devices of a node share its fast link; ",
                                            "for several nodes, write NODESxPER_NODExDEVICE"));
  }
  if (level.size > 1 && known.node.bytes_per_second == 0 && !given.has_latency_microseconds()) {
    cluster.warnings.push_back(absl::StrCat("level ", Quote(level.name), ": assumed a latency of ",
                                            FormatSeconds(level.link.latency_seconds)));
  }
  cluster.levels.push_back(std::move(level));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Cluster> ClusterFromProto(const v1::Cluster& given, double nic_gbps) {
  SW_RETURN_IF_ERROR(CheckFormatVersion(given.format_version()));
  if (nic_gbps != 0) SW_RETURN_IF_ERROR(CheckRange("--nic-gbps", nic_gbps, 1e-3, 1e9));
  if (!given.has_device() || given.levels().empty() || given.levels().size() > kMaxLevels) {
    return BadInput("a cluster needs a 'device', and from 1 to ", kMaxLevels, " 'levels'");
  }
  Cluster cluster;
  SW_ASSIGN_OR_RETURN(const KnownDevice known, ReadDevice(given.device(), cluster.warnings));
  cluster.device = known.device;
  cluster.has_bf16 = known.has_bf16;
  for (int i = 0; i < given.levels_size(); ++i) {
    SW_RETURN_IF_ERROR(
        At(absl::StrCat("levels[", i, "]"), AddLevel(given.levels(i), known, nic_gbps, cluster)));
  }
  return cluster;
}

v1::Cluster ClusterToProto(const Cluster& cluster) {
  v1::Cluster proto;
  proto.set_format_version(kFormatVersion);
  proto.mutable_device()->set_name(cluster.device.name);
  Write(cluster.device, kDeviceFigures, *proto.mutable_device());
  std::string name = cluster.device.name;
  for (const Level& level : cluster.levels) {
    v1::Level& out = *proto.add_levels();
    out.set_name(level.name);
    out.set_size(level.size);
    if (level.link.bytes_per_second > 0) Write(level.link, kLinkFigures, out);
    name = absl::StrCat(level.size, "x", name);
  }
  proto.set_name(name);
  return proto;
}

}  // namespace shardwright
