#include "calibration/link_evidence.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_format.h"

namespace shardwright {
namespace {

// A test shows the bandwidth if latency is at most this share of its largest size's time.
constexpr double kMostLatencyShare = 0.25;
// Below the first, a rise in time is noise. From the second, the wire dominates on any link.
constexpr double kLeastWireBytes = 64 << 10;
constexpr double kSurelyWireBytes = 256 << 20;

// How far a timing may beat the wire without a warning. Trees send less than an all-reduce's ring.
constexpr double kMostExcess = 1.1;
constexpr double kMostAllReduceExcess = 1.25;

// `seconds` are by size. The latency is where a line through two large sizes meets size 0.
bool ShowsBandwidth(const std::map<double, double>& seconds) {
  const auto [bytes, time] = *seconds.rbegin();
  if (bytes >= kSurelyWireBytes) return true;
  auto smaller = seconds.upper_bound(bytes / 1.5);
  if (bytes < kLeastWireBytes || smaller == seconds.begin()) return false;
  --smaller;
  const double wire = bytes * (time - smaller->second) / (bytes - smaller->first);
  return wire >= (1 - kMostLatencyShare) * time;
}

std::set<CollectiveKind> KindsThatShowBandwidth(const std::vector<Timing>& timings) {
  std::map<std::tuple<CollectiveKind, int64_t, int64_t>, std::map<double, double>> tests;
  for (const Timing& timing : timings) {
    const Transfer& own = *timing.transfer;
    double& best = tests[{own.kind, own.devices, own.nodes}]
                       .try_emplace(own.bytes, timing.seconds)
                       .first->second;
    best = std::min(best, timing.seconds);
  }
  std::set<CollectiveKind> kinds;
  for (const auto& [test, seconds] : tests) {
    if (ShowsBandwidth(seconds)) kinds.insert(std::get<CollectiveKind>(test));
  }
  return kinds;
}

// The time of the bytes alone, at the whole bandwidth of the outermost level.
double WireSeconds(const Timing& timing) {
  constexpr double kUnlimited = 1e30;
  Cluster ideal = *timing.cluster;
  ideal.device.launch_seconds = 0;
  const Link real = ideal.levels.back().link;
  for (Level& level : ideal.levels) level.link = {.bytes_per_second = kUnlimited};
  ideal.levels.back().link = {
      .bytes_per_second = real.bytes_per_second,
      .efficiency = 1,
      .switch_reduction_efficiency = real.switch_reduction_efficiency > 0 ? 1.0 : 0.0,
      .fill_share = 0,
      .peers = real.peers};
  return timing.predict(ideal);
}

// By how many times the timings beat the link's bandwidth; 0 if none clearly does.
double Excess(const std::vector<Timing>& timings) {
  double most = 0;
  for (const Timing& timing : timings) {
    const Transfer& own = *timing.transfer;
    // The one send that leaves a node may have more than its share of the cards.
    if (own.kind == CollectiveKind::kSendRecv && own.nodes > 1 && own.devices > own.nodes) continue;
    const double excess = WireSeconds(timing) / timing.seconds;
    if (excess > (own.kind == CollectiveKind::kAllReduce ? kMostAllReduceExcess : kMostExcess)) {
      most = std::max(most, excess);
    }
  }
  return most;
}

void WarnOfIdleDevices(const std::vector<Timing>& timings, int64_t node_size, Warnings& warnings) {
  int64_t fewest = node_size;
  for (const Timing& timing : timings) {
    fewest = std::min(fewest, timing.transfer->groups * timing.transfer->devices_in_a_node());
  }
  if (fewest == node_size) return;
  warnings.push_back(absl::StrFormat(
      "a test between nodes used %d of a node's %d devices; assumed a network card for each "
      "device. "
      "Give `nvidia-smi topo -m`, which counts the cards, or a test on all the devices",
      fewest, node_size));
}

}  // namespace

std::set<std::string_view> HeldLinkConstants(const std::vector<Timing>& timings,
                                             const Cluster& cluster, LinkFacts facts,
                                             Warnings& warnings) {
  const bool between = timings[0].transfer->nodes > 1;
  const std::string_view place = between ? "between nodes" : "in a node";
  const double rate = cluster.levels[between ? 1 : 0].link.bytes_per_second / 1e9;
  std::set<std::string_view> held = {facts.stated_bandwidth ? "gigabytes_per_second"
                                                            : "efficiency"};
  const std::set<CollectiveKind> kinds = KindsThatShowBandwidth(timings);
  if (!kinds.contains(CollectiveKind::kAllReduce)) {
    held.insert({"all_reduce_factor", "switch_reduction_efficiency"});
  }
  if (!kinds.contains(CollectiveKind::kAllToAll)) held.insert("all_to_all_factor");
  if (!kinds.contains(CollectiveKind::kSendRecv)) held.insert("send_factor");
  if (kinds.empty()) {
    held.insert({"gigabytes_per_second", "efficiency", "fill_share", "pair_factor", "pair_decay"});
    warnings.push_back(
        absl::StrFormat("no collective %s is large enough to show the bandwidth, so it stays at "
                        "%.4g GB/s a device; "
                        "time sizes up to 1 GB",
                        place, rate));
  } else if (between && !facts.known_cards) {
    WarnOfIdleDevices(timings, cluster.levels[0].size, warnings);
  }
  if (std::ranges::none_of(
          timings, [](const Timing& t) { return t.transfer->bytes <= kSmallCollectiveBytes; })) {
    held.insert({"latency_microseconds", "start_microseconds"});
    warnings.push_back(absl::StrFormat(
        "no collective %s is small enough to show the latency, so it was not fitted; time sizes "
        "from 1 KB",
        place));
  }
  if (const double excess = facts.stated_bandwidth ? Excess(timings) : 0; excess > 0) {
    warnings.push_back(absl::StrFormat(
        "collectives %s reach %.3g GB/s (%.0f Gbit/s) a device, but the stated bandwidth is %.3g "
        "GB/s; correct it, or leave it out to have it fitted",
        place, excess * rate, 8 * excess * rate, rate));
  }
  return held;
}

}  // namespace shardwright
