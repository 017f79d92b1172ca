#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/measurements/nccl.h"
#include "formats/io/json_fields.h"

namespace shardwright {
namespace {

using JsonValue = google::protobuf::Value;

std::string Text(const JsonValue& object, std::string_view key) {
  return absl::AsciiStrToLower(FieldOf(object, key).string_value());
}

// The root and "nan" are written as text.
std::optional<double> Finite(const JsonValue& object, std::string_view key) {
  const std::optional<double> number = NumberOf(FieldOf(object, key));
  return number && std::isfinite(*number) ? number : std::nullopt;
}

int Count(const JsonValue& object, std::string_view key, int least) {
  return static_cast<int>(
      std::clamp<double>(Finite(object, key).value_or(least), least, kMaxDevices));
}

// Each process lists only the first of its devices.
absl::Status ReadRanks(const JsonValue& config, NcclRun& run) {
  const int64_t each = int64_t{Count(config, "nthreads", 1)} * Count(config, "ngpus", 1);
  for (const JsonValue& process : ItemsOf(FieldOf(config, "devices"))) {
    NcclRank rank{Count(process, "rank", 0), Count(process, "group", 0), Text(process, "hostname"),
                  Count(process, "device", 0), Text(process, "device_hex")};
    if (rank.rank % each != 0) continue;
    if (std::ssize(run.ranks) + each > kMaxDevices) {
      return BadInput("it has more ranks than the limit of ", kMaxDevices);
    }
    for (int i = 0; i < each; ++i, ++rank.rank, ++rank.device) run.ranks.push_back(rank);
    run.product = Text(process, "device_info");
  }
  return absl::OkStatus();
}

NcclRow RowOf(const JsonValue& result) {
  const JsonValue& timed = FieldOf(result, "out_of_place");
  const std::string operation = Text(result, "redop");
  const std::optional<double> wrong = Finite(timed, "nwrong");
  NcclRow row{.bytes = SaturatingCast(Finite(result, "size").value_or(0)),
              .seconds = 1e-6 * Finite(timed, "time").value_or(0),
              .bandwidth = Finite(timed, "alg_bw").value_or(0),
              .bus_bandwidth = Finite(timed, "bus_bw").value_or(0),
              .reduces = !operation.empty() && operation != "none",
              .rooted = Finite(result, "root").value_or(-1) >= 0,
              .wrong = wrong.value_or(0) > 0};
  if (wrong) {
    row.checks = Finite(FieldOf(result, "in_place"), "nwrong") ? NcclRow::Checks::kBoth
                                                               : NcclRow::Checks::kOutOfPlace;
  }
  return row;
}

}  // namespace

absl::StatusOr<v1::Measurements> ReadNcclJson(const JsonDocument& json,
                                              std::string_view file_name) {
  google::protobuf::Struct root;
  SW_RETURN_IF_ERROR(json.ReadInto(root));
  const JsonValue& config = FieldOf(root, "config");
  NcclRun run{.aggregated = Count(config, "aggregated_iterations", 1) > 1};
  if (const auto& command = ItemsOf(FieldOf(root, "args")); !command.empty()) {
    run.name = TestNamedBy({"starting:", absl::AsciiStrToLower(command[0].string_value())});
  }
  SW_RETURN_IF_ERROR(ReadRanks(config, run));
  for (const JsonValue& result : ItemsOf(FieldOf(root, "results"))) {
    run.host_times |= Finite(FieldOf(result, "out_of_place"), "cpu_time").has_value();
    run.rows.push_back(RowOf(result));
  }
  if (run.rows.empty()) return BadInput("this run of nccl-tests ended before it had any results");
  return TimingsOf({run}, file_name, 0);
}

}  // namespace shardwright
