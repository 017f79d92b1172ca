#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/measurements/nccl.h"

namespace shardwright {
namespace {

using Ranks = std::vector<NcclRank>;
using Node = std::pair<std::string_view, int>;  // A host's name, and which of that name it is.

// nccl-tests numbers its ranks through all the groups. A list that starts again in each is put so.
void NumberThroughGroups(Ranks& ranks) {
  std::map<std::pair<int, int>, int> numbers;
  for (const NcclRank& each : ranks) numbers[{each.group, each.rank}] = 0;
  if (std::ranges::count(numbers, 0, [](const auto& entry) { return entry.first.second; }) < 2) {
    return;
  }
  for (int next = 0; auto& entry : numbers) entry.second = next++;
  for (NcclRank& each : ranks) each.rank = numbers[{each.group, each.rank}];
}

// Built without MPI, the program runs alone on each node, and every node lists the same ranks.
absl::Status KeepOneRun(Ranks& ranks) {
  if (std::ranges::adjacent_find(ranks, {}, &NcclRank::rank) == ranks.end()) {
    return absl::OkStatus();
  }
  std::map<std::string, int64_t> counts;
  for (const NcclRank& each : ranks) ++counts[each.host];
  for (const auto& entry : counts) {
    if (entry.second != int64_t{ranks.back().rank} + 1) continue;
    std::erase_if(ranks, [&](const NcclRank& each) { return each.host != entry.first; });
    return absl::OkStatus();
  }
  return BadInput("the ranks of several runs are mixed; save each run in a file of its own");
}

// Containers often have one name, and nccl-tests cuts a name at its first dot. But no two ranks
// share a device, so a device that is listed again is on another node.
std::vector<Node> NodesOf(const Ranks& ranks) {
  // A rank that sees only its own device calls it 0, and several devices may be on one bus.
  std::set<std::string_view> with_known_devices = {"localhost"};
  for (const NcclRank& each : ranks) {
    if (each.device > 0 || absl::StrContains(each.bus, ':')) with_known_devices.insert(each.host);
  }
  std::map<std::tuple<std::string_view, int, std::string_view>, int> listed;
  std::vector<Node> nodes;
  nodes.reserve(ranks.size());
  for (const NcclRank& each : ranks) {
    const int earlier = listed[{each.host, each.device, each.bus}]++;
    nodes.emplace_back(each.host, with_known_devices.contains(each.host) ? earlier : 0);
  }
  return nodes;
}

// Other output can garble a line, and people leave out the middle of a long list.
NcclGroup WithMissingRanks(const Ranks& ranks, const std::vector<Node>& nodes) {
  std::map<Node, int64_t> first_ranks;
  int64_t node_size = 1;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const int64_t first = first_ranks.try_emplace(nodes[i], ranks[i].rank).first->second;
    node_size = std::max({node_size, ranks[i].rank - first + 1, int64_t{ranks[i].device} + 1});
  }
  const int64_t count = int64_t{ranks.back().rank} + 1;
  return {count, std::max<int64_t>(std::ssize(first_ranks), CeilDiv(count, node_size))};
}

}  // namespace

absl::StatusOr<NcclGroup> GroupOf(Ranks ranks) {
  NumberThroughGroups(ranks);
  const auto place = [](const NcclRank& each) { return std::tie(each.rank, each.host); };
  std::ranges::sort(ranks, {}, place);
  ranks.erase(std::ranges::unique(ranks, {}, place).begin(), ranks.end());
  SW_RETURN_IF_ERROR(KeepOneRun(ranks));
  const std::vector<Node> nodes = NodesOf(ranks);
  const int64_t members = std::ranges::count(ranks, ranks[0].group, &NcclRank::group);
  if (ranks.back().rank >= std::ssize(ranks)) {
    if (members == std::ssize(ranks)) return WithMissingRanks(ranks, nodes);
    return BadInput("it ran in several groups, and some of their Rank lines are missing");
  }
  std::set<Node> own;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i].group == ranks[0].group) own.insert(nodes[i]);
  }
  const int64_t at_work =
      std::ranges::count_if(nodes, [&](const Node& node) { return own.contains(node); });
  return NcclGroup{members, std::ssize(own), at_work / members};
}

}  // namespace shardwright
