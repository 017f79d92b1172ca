#include "formats/measured/nccl_json.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/measured/nccl_runs.h"

namespace shardwright {
namespace {

// A value, or the error of a key that is absent.
using Json = simdjson::simdjson_result<simdjson::dom::element>;

std::string Text(const Json& value) {
  std::string_view text;
  return value.get(text) == simdjson::SUCCESS ? absl::AsciiStrToLower(text) : "";
}

// The root and "nan" are written as text.
std::optional<double> Number(const Json& value) {
  double number = 0;
  if (value.get(number) == simdjson::SUCCESS || absl::SimpleAtod(Text(value), &number)) {
    if (std::isfinite(number)) return number;
  }
  return std::nullopt;
}

int Count(const Json& value, int least) {
  return static_cast<int>(std::clamp<double>(Number(value).value_or(least), least, kMaxDevices));
}

std::vector<Json> List(const Json& value) {
  std::vector<Json> elements;
  if (simdjson::dom::array list; value.get(list) == simdjson::SUCCESS) {
    for (simdjson::dom::element each : list) elements.emplace_back(std::move(each));
  }
  return elements;
}

// Each process lists only the first of its devices.
absl::Status ReadRanks(const Json& config, NcclRun& run) {
  const int64_t each = int64_t{Count(config["nthreads"], 1)} * Count(config["ngpus"], 1);
  for (const Json& process : List(config["devices"])) {
    NcclRank rank{Count(process["rank"], 0), Count(process["group"], 0), Text(process["hostname"]),
                  Count(process["device"], 0), Text(process["device_hex"])};
    if (rank.rank % each != 0) continue;
    if (std::ssize(run.ranks) + each > kMaxDevices) {
      return BadInput("it has more ranks than the limit of ", kMaxDevices);
    }
    for (int i = 0; i < each; ++i, ++rank.rank, ++rank.device) run.ranks.push_back(rank);
    run.product = Text(process["device_info"]);
  }
  return absl::OkStatus();
}

NcclRow RowOf(const Json& result) {
  const Json timed = result["out_of_place"];
  const std::string operation = Text(result["redop"]);
  const std::optional<double> wrong = Number(timed["nwrong"]);
  NcclRow row{.bytes = SaturatingCast(Number(result["size"]).value_or(0)),
              .seconds = 1e-6 * Number(timed["time"]).value_or(0),
              .bandwidth = Number(timed["alg_bw"]).value_or(0),
              .bus_bandwidth = Number(timed["bus_bw"]).value_or(0),
              .reduces = !operation.empty() && operation != "none",
              .rooted = Number(result["root"]).value_or(-1) >= 0,
              .wrong = wrong.value_or(0) > 0};
  if (wrong) {
    row.checks = Number(result["in_place"]["nwrong"]) ? NcclRow::Checks::kBoth
                                                      : NcclRow::Checks::kOutOfPlace;
  }
  return row;
}

}  // namespace

bool LooksLikeNcclJson(const JsonDocument& json) {
  return json.Has("nccl_version") || (json.Has("config") && json.Has("results"));
}

absl::StatusOr<v1::Measurements> ReadNcclJson(const std::string& text, std::string_view file_name) {
  simdjson::dom::parser parser;
  const Json root = parser.parse(text);
  NcclRun run{.aggregated = Count(root["config"]["aggregated_iterations"], 1) > 1};
  if (const std::vector<Json> command = List(root["args"]); !command.empty()) {
    run.name = TestNamedBy({"starting:", Text(command[0])});
  }
  SW_RETURN_IF_ERROR(ReadRanks(root["config"], run));
  for (const Json& result : List(root["results"])) {
    run.host_times |= Number(result["out_of_place"]["cpu_time"]).has_value();
    run.rows.push_back(RowOf(result));
  }
  if (run.rows.empty()) return BadInput("this run of nccl-tests ended before it had any results");
  return TimingsOf({run}, file_name, 0);
}

}  // namespace shardwright
