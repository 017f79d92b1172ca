#include "calibration/link_evidence.h"

#include <algorithm>
#include <map>
#include <tuple>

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

}  // namespace

LinkEvidence EvidenceOf(const std::vector<Timing>& timings, const Cluster& cluster,
                        LinkFacts facts) {
  const bool between = timings[0].transfer->nodes > 1;
  const std::set<CollectiveKind> kinds = KindsThatShowBandwidth(timings);
  const auto is_small = [](const Timing& t) { return t.transfer->bytes <= kSmallCollectiveBytes; };
  LinkEvidence evidence{
      .between_nodes = between,
      .gigabytes_per_second = cluster.levels[between ? 1 : 0].link.bytes_per_second / 1e9,
      .shows_bandwidth = !kinds.empty(),
      .shows_latency = std::ranges::any_of(timings, is_small),
      .node_size = cluster.levels[0].size,
      .devices_used = cluster.levels[0].size,
      .excess = facts.stated_bandwidth ? Excess(timings) : 0,
      .held = {facts.stated_bandwidth ? "gigabytes_per_second" : "efficiency"}};
  std::set<std::string_view>& held = evidence.held;
  if (!kinds.contains(CollectiveKind::kAllReduce)) {
    held.insert({"all_reduce_factor", "switch_reduction_efficiency"});
  }
  if (!kinds.contains(CollectiveKind::kAllToAll)) held.insert("all_to_all_factor");
  if (!kinds.contains(CollectiveKind::kSendRecv)) held.insert("send_factor");
  if (kinds.empty()) {
    held.insert({"gigabytes_per_second", "efficiency", "fill_share", "pair_factor", "pair_decay"});
  } else if (between && !facts.known_cards) {
    for (const Timing& timing : timings) {
      const int64_t used = timing.transfer->groups * timing.transfer->devices_in_a_node();
      evidence.devices_used = std::min(evidence.devices_used, used);
    }
  }
  if (!evidence.shows_latency) held.insert({"latency_microseconds", "start_microseconds"});
  return evidence;
}

}  // namespace shardwright
