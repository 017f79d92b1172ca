// Reads the files that `calibrate` takes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/measurements/trainer_log.h"
#include "formats/io/csv.h"
#include "formats/io/json.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

// Recognised by content: a log of nccl-tests or its JSON, the output of `nvidia-smi topo -m`, a
// probe's JSON, a CSV of steps, or a trainer's log. Errors start with the file's name.
// `job` is for a log; its `trust_remote_code` is also for the models that a table names.
absl::StatusOr<v1::Measurements> ReadMeasurements(const std::string& path,
                                                  const LoggedJob& job = {});

// A line of what a program printed, in lower case.
using Words = std::vector<std::string>;

// Without a launcher's prefix, which may be joined to the first word of a line.
inline std::string_view Unprefixed(std::string_view word) {
  return word.substr(word.rfind(':') + 1);
}

// The output of NVIDIA's nccl-tests, or AMD's rccl-tests, as people save it.
bool LooksLikeNcclLog(const std::vector<Words>& lines);

// `file_name` may say which test it was. A log with no usable row is an error.
absl::StatusOr<v1::Measurements> ReadNcclLog(const std::vector<Words>& lines,
                                             std::string_view file_name);

// The file that nccl-tests writes with -J. `file_name` may say which test it was.
absl::StatusOr<v1::Measurements> ReadNcclJson(const JsonDocument& json, std::string_view file_name);

// The matrix that `nvidia-smi topo -m` prints.
bool LooksLikeTopology(const std::vector<Words>& lines);
// That of `nvidia-smi topo -p2p`, whose entries are statuses. It is no topology.
bool IsPeerAccessMatrix(const std::vector<Words>& lines);
// The result has no `nvlinks` if the matrix is one that would not show them.
absl::StatusOr<v1::Measurements> ReadTopology(const std::vector<Words>& lines);

// A table of measured steps. docs/calibration.md lists its columns.
std::optional<CsvHeader> FindStepsHeader(std::string_view text);

// Also reads the models, plans and clusters that it names, from `folder`.
absl::StatusOr<v1::Measurements> ReadSteps(std::string_view text, const CsvHeader& header,
                                           const std::filesystem::path& folder,
                                           bool trust_remote_code);

}  // namespace shardwright
