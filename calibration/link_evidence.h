// What the collectives that were timed at one level can tell of its link, and what they cannot.
#pragma once

#include <set>
#include <string_view>
#include <vector>

#include "calibration/timings.h"

namespace shardwright {

struct LinkFacts {
  bool stated_bandwidth;  // Then it is kept, and its efficiency is fitted.
  bool known_cards;
};

// formats/text warns of what stays assumed, and of timings that contradict a stated bandwidth.
struct LinkEvidence {
  bool between_nodes;
  double gigabytes_per_second;  // Of a device, before the fit.
  bool shows_bandwidth, shows_latency;
  // A node's devices, and the fewest of them that a test used. They differ only if that made the
  // fit assume a network card for each.
  int64_t node_size, devices_used;
  double excess;  // By how many times the timings beat a stated bandwidth; 0 if none clearly does.
  std::set<std::string_view> held;  // The fields of the link that the fit must leave alone.
};

// There is a timing at least, each with a transfer.
LinkEvidence EvidenceOf(const std::vector<Timing>& timings, const Cluster& cluster,
                        LinkFacts facts);

}  // namespace shardwright
