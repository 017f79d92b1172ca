#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/measurements/nccl.h"

namespace shardwright {
namespace {

using Kind = v1::Collective::Kind;
using Rows = std::vector<NcclRow>;

// From this size, the time to start a collective is a small part of the whole.
constexpr int64_t kBandwidthBoundBytes = 32 << 20;
// A smaller bandwidth has too few digits to check a time by.
constexpr double kLeastTellingBandwidth = 0.05;
// No node has more devices, so a larger group is timed between nodes.
constexpr double kLargestNode = 16;

const NcclRow& Fastest(const Rows& rows) {
  return *std::ranges::max_element(rows, {}, &NcclRow::bandwidth);
}

// The small sizes pass the check of their bandwidth whatever their time is, so they are no better
// than the large ones.
absl::Status CheckTimes(const NcclRun& run) {
  if (run.host_times) {
    return BadInput(
        "it was run with -C 1, so its cputime is the host's time and not the collective's; run it "
        "without -C");
  }
  const auto confirmed = std::ranges::count_if(run.rows, [](const NcclRow& row) {
    return row.BandwidthFollows() && row.bandwidth >= kLeastTellingBandwidth;
  });
  const auto refuted = std::ranges::count_if(
      run.rows, [](const NcclRow& row) { return row.bytes > 0 && !row.BandwidthFollows(); });
  if (refuted <= confirmed) return absl::OkStatus();
  return BadInput(
      "its bandwidths do not follow from its sizes and its times in microseconds, as after -C 1");
}

// Sizes start again for each type, operation and cycle, and so they do for the next test in a file
// that has lost its comments.
std::vector<Rows> TablesIn(const Rows& rows) {
  std::vector<Rows> sweeps;
  for (const NcclRow& row : rows) {
    if (sweeps.empty() || row.bytes < sweeps.back().back().bytes) sweeps.emplace_back();
    sweeps.back().push_back(row);
  }
  std::vector<Rows> tables;
  NcclRow fastest;
  for (const Rows& sweep : sweeps) {
    const NcclRow& own = Fastest(sweep);
    const bool starts = tables.empty() || !own.IsOfSameKindAs(fastest);
    if (starts) tables.emplace_back();
    if (starts || own.bandwidth > fastest.bandwidth) fastest = own;
    tables.back().insert(tables.back().end(), sweep.begin(), sweep.end());
  }
  return tables;
}

class Collector {
 public:
  Collector(std::string_view file_name, bool has_half_checked)
      : file_name_(file_name), has_half_checked_(has_half_checked) {}

  void Add(const NcclRun& run) {
    const bool unused = run.name && run.name->source == TestName::Source::kTitle &&
                        run.name->kind == v1::Collective::KIND_UNSPECIFIED;
    if (const absl::Status times = CheckTimes(run); !times.ok() && !unused) return Reject(times);
    Rows rows = run.rows;
    std::erase_if(rows, [](const NcclRow& row) { return !row.BandwidthFollows(); });
    if (std::erase_if(rows, [](const NcclRow& row) { return row.wrong; }) > 0) {
      warnings_.emplace("rows with wrong results were skipped");
    }
    const auto is_too_short = [&](const NcclRow& row) {
      return run.aggregated && row.bytes < kBandwidthBoundBytes;
    };
    if (std::erase_if(rows, is_too_short) > 0) {
      warnings_.emplace(
          "a test was run with -m, which hides the latency, so its sizes under 32 MiB were "
          "skipped");
    }
    std::optional<TestName> name = run.name;
    for (const Rows& table : TablesIn(rows)) {
      const absl::Status added = AddTable(table, std::exchange(name, std::nullopt), run);
      if (!added.ok()) Reject(added);
    }
  }

  absl::StatusOr<v1::Measurements> Finish(int64_t lines) && {
    result_.set_skipped_lines(lines - result_.collectives_size());
    result_.mutable_warnings()->Add(warnings_.begin(), warnings_.end());
    if (!result_.collectives().empty()) return std::move(result_);
    if (!warnings_.empty()) return BadInput("no usable rows: ", *warnings_.begin());
    return BadInput(
        "no usable rows, and ", result_.skipped_lines(),
        " lines skipped. Expected the table of all_reduce_perf, all_gather_perf, "
        "reduce_scatter_perf, alltoall_perf or sendrecv_perf, with rows of size, count, type, time "
        "(us), algbw and busbw; or else the output of `nvidia-smi topo -m`, a probe's JSON, or a "
        "CSV with a step_seconds column");
  }

 private:
  void Reject(const absl::Status& cause) {
    warnings_.insert(absl::StrCat("a test was skipped: ", cause.message()));
  }

  absl::Status AddTable(const Rows& rows, const std::optional<TestName>& name, const NcclRun& run) {
    NcclGroup group;
    if (!run.ranks.empty()) {
      SW_ASSIGN_OR_RETURN(group, GroupOf(run.ranks));
    }
    if (group.ranks == 1) return BadInput("it ran on one device");
    const NcclRow& fastest = Fastest(rows);
    SW_ASSIGN_OR_RETURN(
        const Kind kind,
        KindOfTest({fastest, group.ranks, name, file_name_, has_half_checked_}, warnings_));
    if (run.ranks.empty()) {
      SW_ASSIGN_OR_RETURN(group.ranks, RanksShownBy(fastest, kind));
    }
    NoteProduct(run.product);
    for (const NcclRow& row : rows) {
      v1::CollectiveTiming& timing = *result_.add_collectives();
      timing.set_kind(kind);
      timing.set_devices(group.ranks);
      timing.set_nodes(group.nodes);
      timing.set_groups(group.groups);
      timing.set_bytes(row.bytes);
      timing.set_seconds(row.seconds);
    }
    return absl::OkStatus();
  }

  // 0 if they are too many to count. The bus bandwidth of n ranks has the factor (n - 1) / n.
  absl::StatusOr<int64_t> RanksShownBy(const NcclRow& row, Kind kind) {
    const double passes = kind == v1::Collective::KIND_ALL_REDUCE ? 2 : 1;
    if (kind != v1::Collective::KIND_SEND_RECV && row.bandwidth > 0) {
      const double inverse = 1 - row.bus_bandwidth / row.bandwidth / passes;
      const double doubt = 2 * row.rounding() / row.bandwidth;
      const double ranks = inverse > 0 ? std::round(1 / inverse) : 0;
      if (ranks >= 2 && ranks * ranks * doubt < 1) {
        warnings_.insert(
            absl::StrCat("a test lists no ranks; its bus bandwidth shows that there were ", ranks));
        return static_cast<int64_t>(ranks);
      }
      if ((inverse + doubt) * kLargestNode < 1) {
        warnings_.emplace("a test lists no ranks, and was taken to run on the whole cluster");
        return 0;
      }
    }
    return BadInput(
        "it has no Rank lines, and its table does not show whether it ran in a node or between "
        "nodes; give the whole log");
  }

  void NoteProduct(std::string_view given) {
    if (given.empty()) return;
    const std::string product = Printable(absl::AsciiStrToUpper(given));
    if (!result_.has_device()) result_.mutable_device()->set_name(product);
    if (product == result_.device().name()) return;
    warnings_.insert(absl::StrCat("it has tests on both ", Quote(result_.device().name()), " and ",
                                  Quote(product)));
  }

  const std::string_view file_name_;
  const bool has_half_checked_;
  std::set<std::string> warnings_;
  v1::Measurements result_;
};

}  // namespace

absl::StatusOr<v1::Measurements> TimingsOf(const std::vector<NcclRun>& runs,
                                           std::string_view file_name, int64_t skipped_lines) {
  Collector collector(file_name, std::ranges::any_of(runs, [](const NcclRun& run) {
                        return std::ranges::count(run.rows, NcclRow::Checks::kOutOfPlace,
                                                  &NcclRow::checks) > 0;
                      }));
  int64_t lines = skipped_lines;
  for (const NcclRun& run : runs) {
    collector.Add(run);
    lines += std::ssize(run.rows);
  }
  return std::move(collector).Finish(lines);
}

}  // namespace shardwright
