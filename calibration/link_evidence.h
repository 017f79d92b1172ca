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

// The fields of the link that a fit to `timings` must leave alone. Warns of what stays assumed, and
// of timings that contradict a stated bandwidth. There is a timing at least, each with a transfer.
std::set<std::string_view> HeldLinkConstants(const std::vector<Timing>& timings,
                                             const Cluster& cluster, LinkFacts facts,
                                             Warnings& warnings);

}  // namespace shardwright
