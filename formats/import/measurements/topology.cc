#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/connected_components.hpp>
#include <map>
#include <numeric>

#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/measurements/read.h"

namespace shardwright {
namespace {

constexpr int64_t kMostNvlinks = 18;  // That any device has.

// The number in a word such as "gpu3", or -1.
int NumberAfter(std::string_view start, std::string_view word) {
  int number = 0;
  return word.starts_with(start) && absl::SimpleAtoi(word.substr(start.size()), &number) ? number
                                                                                         : -1;
}

bool IsPath(std::string_view word) {
  constexpr std::array kPaths = {"x", "sys", "soc", "node", "phb", "pxb", "pix"};
  return NumberAfter("nv", word) >= 0 || std::ranges::count(kPaths, word) > 0;
}

// The GPUs that a header names, or 0 for any other line.
int64_t ColumnsOf(const Words& words) {
  if (std::ranges::count(words, "affinity") == 0) return 0;
  auto word = std::ranges::adjacent_find(words, [](const std::string& a, const std::string& b) {
    return a.ends_with("gpu0") && b == "gpu1";
  });
  if (word == words.end()) return 0;
  int64_t count = 1;
  for (++word; word != words.end() && NumberAfter("gpu", *word) == count; ++word) ++count;
  return count;
}

struct Matrix {
  int64_t columns = 0;
  std::map<int, Words> rows;  // By GPU: its paths to the GPUs, and then to the network cards.
};

// The label of a row, such as "gpu3" before "nv4".
Words::const_iterator FindLabel(const Words& words) {
  return std::ranges::adjacent_find(words, [](const std::string& a, const std::string& b) {
    return NumberAfter("gpu", Unprefixed(a)) >= 0 && IsPath(b);
  });
}

// The first row of a peer-access matrix, which alone starts as a topology's does.
bool IsPeerAccessRow(const Words& words) {
  constexpr std::array kStatuses = {"ok", "cns", "gns", "tns", "ns", "dr", "u"};
  const auto label = FindLabel(words);
  return words.end() - label > 2 && std::ranges::count(kStatuses, label[2]) > 0;
}

// `nvidia-smi topo -mp` leaves NVLinks out of its matrix, and out of its legend.
bool HidesNvlinks(const std::vector<Words>& lines) {
  const auto explains = [&](std::string_view path) {
    return std::ranges::any_of(lines, [&](const Words& words) {
      return std::ranges::adjacent_find(words, [&](const std::string& a, const std::string& b) {
               return Unprefixed(a) == path && b == "=";
             }) != words.end();
    });
  };
  return explains("pix") && !explains("nv#");
}

// Lines may have a launcher's prefix, and those of several nodes may be mixed. The first of each
// counts, unless a later one shows NVLinks and it does not.
Matrix FindMatrix(const std::vector<Words>& lines) {
  const auto has_nvlinks = [](const Words& paths) {
    return std::ranges::any_of(paths,
                               [](const std::string& path) { return path.starts_with("nv"); });
  };
  Matrix matrix;
  for (const Words& words : lines) {
    if (matrix.columns == 0) matrix.columns = ColumnsOf(words);
    const auto label = FindLabel(words);
    if (label == words.end() || IsPeerAccessRow(words)) continue;
    const int gpu = NumberAfter("gpu", Unprefixed(*label));
    Words paths(label + 1, std::find_if_not(label + 1, words.end(), IsPath));
    // Other output may say "gpu3 node 1" or "gpu0 x 8". A GPU's row has X in its own column.
    if (gpu >= std::ssize(paths) || paths[gpu] != "x") continue;
    Words& row = matrix.rows[gpu];
    if (row.size() <= 1 || (has_nvlinks(paths) && !has_nvlinks(row))) row = std::move(paths);
  }
  return matrix;
}

}  // namespace

bool IsPeerAccessMatrix(const std::vector<Words>& lines) {
  return std::ranges::any_of(lines, IsPeerAccessRow);
}

bool LooksLikeTopology(const std::vector<Words>& lines) {
  const Matrix matrix = FindMatrix(lines);
  return matrix.columns > 0 || !matrix.rows.empty();
}

absl::StatusOr<v1::Measurements> ReadTopology(const std::vector<Words>& lines) {
  auto [count, rows] = FindMatrix(lines);
  if (std::ssize(rows) < count) {
    return BadInput("the matrix has ", count, " GPUs, but rows for only ", rows.size());
  }
  if (count == 0) count = std::ssize(rows);
  v1::Measurements result;
  v1::Topology& topology = *result.mutable_topology();
  boost::adjacency_list<boost::vecS, boost::vecS, boost::undirectedS> linked(count);
  int64_t fewest = kSaturated;
  for (int64_t from = 0; from < count; ++from) {
    const Words& row = rows[static_cast<int>(from)];
    if (std::ssize(row) < count) {
      return BadInput("the row of GPU", from, " should start with ", count,
                      " entries such as X, NV4, PIX or SYS");
    }
    topology.set_network_cards(std::max(topology.network_cards(), std::ssize(row) - count));
    std::vector<int64_t> links;
    for (int64_t to = 0; to < count; ++to) {
      if (NumberAfter("nv", row[to]) <= 0) continue;
      links.push_back(NumberAfter("nv", row[to]));
      boost::add_edge(from, to, linked);
    }
    // Behind a switch, every pair shows all the links of a device.
    const int64_t sum = std::accumulate(links.begin(), links.end(), int64_t{0});
    fewest = std::min(fewest, sum > kMostNvlinks ? std::ranges::max(links) : sum);
  }
  std::vector<int> components(count);
  const bool joined = boost::connected_components(linked, components.data()) == 1;
  if (!joined && boost::num_edges(linked) > 0) {
    result.add_warnings("NVLink joins only some of the GPUs, so all are modelled as on PCIe");
  }
  topology.set_devices(count);
  if (boost::num_edges(linked) > 0 || !HidesNvlinks(lines)) {
    topology.set_nvlinks(joined ? fewest : 0);
  }
  return result;
}

}  // namespace shardwright
