#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "formats/import/measurements/nccl.h"
#include "graph/tensor_type.h"

namespace shardwright {
namespace {

bool IsType(std::string_view word) {
  return std::ranges::any_of(
      std::array{"float", "double", "half", "int", "uint", "bfloat", "char", "f8", "fp8"},
      [&](std::string_view start) { return word.starts_with(start); });
}

std::optional<double> Number(std::string_view word) {
  double number = 0;
  if (absl::SimpleAtod(word, &number) && std::isfinite(number) && number >= 0) return number;
  return std::nullopt;
}

double BandwidthOf(const NcclRow& row) {
  return static_cast<double>(row.bytes) / row.seconds / 1e9;
}

// `row` with the time and the two bandwidths at `first`. The column of errors must follow them.
std::optional<NcclRow> WithTimes(NcclRow row, const Words& words, size_t first) {
  if (first + 3 >= words.size()) return std::nullopt;
  const std::optional<double> time = Number(words[first]);
  const std::optional<double> bandwidth = Number(words[first + 1]);
  const std::optional<double> bus = Number(words[first + 2]);
  if (!time || *time == 0 || !bandwidth || !bus || !absl::StrContains(words[first + 1], '.') ||
      !absl::StrContains(words[first + 2], '.')) {
    return std::nullopt;
  }
  row.seconds = *time * 1e-6;
  row.bandwidth = *bandwidth;
  row.bus_bandwidth = *bus;
  // From ten seconds on, a time has only two digits.
  if (absl::StrContains(words[first], "e+") && std::abs(BandwidthOf(row) / *bandwidth - 1) < 0.05) {
    row.seconds = static_cast<double>(row.bytes) / *bandwidth / 1e9;
  }
  return row;
}

// Early releases gave all_gather and reduce_scatter their bus bandwidth in both columns. Their
// count is that of one rank's share.
void UndoBusFactor(NcclRow& row, std::string_view count, std::string_view type) {
  const double share =
      Number(count).value_or(0) * DTypeBytes(ParseDType(type).value_or(DType::kI8));
  if (share == 0 || row.bandwidth != row.bus_bandwidth) return;
  const double ranks = static_cast<double>(row.bytes) / share;
  if (ranks < 2) return;
  const double undone = row.bandwidth * ranks / (ranks - 1);
  if (std::abs(undone - BandwidthOf(row)) < std::abs(row.bandwidth - BandwidthOf(row))) {
    row.bandwidth = undone;
  }
}

// Some flags put columns of their own between the two halves of a row, and after them.
NcclRow::Checks ChecksOf(const NcclRow& row, const Words& words, size_t first) {
  if (words[first + 3] == "n/a") return NcclRow::Checks::kNone;
  for (size_t second = first + 4; second < words.size(); ++second) {
    const std::optional<NcclRow> in_place = WithTimes(row, words, second);
    if (!in_place || (second > first + 4 && !in_place->BandwidthFollows())) continue;
    if (!in_place->IsOfSameKindAs(row)) continue;
    return words[second + 3] == "n/a" ? NcclRow::Checks::kOutOfPlace : NcclRow::Checks::kBoth;
  }
  return NcclRow::Checks::kNone;
}

}  // namespace

double NcclRow::rounding() const {
  return std::max(0.006, 6e-5 * std::max(bandwidth, bus_bandwidth));
}

bool NcclRow::BandwidthFollows() const {
  if (bytes <= 0 || seconds <= 0) return false;
  const double follows = BandwidthOf(*this);
  return std::abs(follows - bandwidth) <= 2 * rounding() + kBandwidthTolerance * follows;
}

bool NcclRow::IsOfSameKindAs(const NcclRow& other) const {
  const double slack = 3 * (rounding() * other.bandwidth + other.rounding() * bandwidth) +
                       3 * rounding() * other.rounding();
  return reduces == other.reduces && rooted == other.rooted &&
         (checks == other.checks || checks == Checks::kNone || other.checks == Checks::kNone) &&
         std::abs(bus_bandwidth * other.bandwidth - other.bus_bandwidth * bandwidth) <= slack;
}

std::optional<size_t> StartOfRow(const Words& words) {
  for (size_t at = 0; at + 2 < words.size(); ++at) {
    int64_t number = 0;
    if (IsType(words[at + 2]) && absl::SimpleAtoi(words[at + 1], &number) &&
        absl::SimpleAtoi(Unprefixed(words[at]), &number)) {
      return at;
    }
  }
  return std::nullopt;
}

// Size, count and type; perhaps an operation and a root; then time, two bandwidths and errors.
std::optional<NcclRow> ParseRow(const Words& words) {
  const std::optional<size_t> start = StartOfRow(words);
  NcclRow head;
  if (!start || !absl::SimpleAtoi(Unprefixed(words[*start]), &head.bytes)) return std::nullopt;
  size_t at = *start + 3;
  if (at < words.size() && absl::ascii_isalpha(words[at][0])) head.reduces = words[at++] != "none";
  int root = -1;
  const bool has_root = at < words.size() && absl::SimpleAtoi(words[at], &root) &&
                        WithTimes(head, words, at + 1).has_value();
  const size_t first = has_root ? at + 1 : at;
  head.rooted = has_root && root >= 0;
  std::optional<NcclRow> row = WithTimes(head, words, first);
  if (!row) return std::nullopt;
  // A count of wrong elements may have an exponent. Early releases give the largest error instead.
  row->wrong = Number(words[first + 3]).value_or(0) >= 1;
  row->checks = ChecksOf(*row, words, first);
  if (!has_root) UndoBusFactor(*row, words[*start + 1], words[*start + 2]);
  return row;
}

}  // namespace shardwright
