#include "formats/import/measurements/read.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/proto/version.h"

namespace shardwright {
namespace {

// Without a terminal's escape codes, and without blank lines.
std::vector<Words> WordsByLine(std::string_view text) {
  std::vector<Words> lines;
  for (const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    std::string plain;
    bool escaped = false;
    for (const char c : line) {
      escaped |= c == '\x1b';
      if (!escaped) plain += absl::ascii_tolower(c);
      escaped &= !absl::ascii_isalpha(c);
    }
    Words words = absl::StrSplit(plain, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (!words.empty()) lines.push_back(std::move(words));
  }
  return lines;
}

absl::StatusOr<v1::Measurements> FromJson(const std::string& text, std::string_view file_name) {
  SW_ASSIGN_OR_RETURN(const JsonDocument json, JsonDocument::Parse(text));
  const bool of_nccl = json.Has("nccl_version") || (json.Has("config") && json.Has("results"));
  if (of_nccl) return ReadNcclJson(json, file_name);
  if (json.Has("levels")) return BadInput("this is a cluster; give it with --cluster");
  SW_RETURN_IF_ERROR(CheckFormatVersion(json.Integer("format_version").value_or(0)));
  v1::Measurements measurements;
  SW_RETURN_IF_ERROR(json.ReadInto(measurements));
  return measurements;
}

absl::StatusOr<v1::Measurements> FromFile(const std::filesystem::path& path, const LoggedJob& job) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path.string()));
  const std::string text = DecodeText(bytes);
  const std::string file_name = path.filename().string();
  if (const std::vector<LoggedRun> runs = ParseTrainerLog(text); !runs.empty()) {
    return StepsOfRuns(runs, job);
  }
  if (absl::StripLeadingAsciiWhitespace(text).starts_with('{')) return FromJson(text, file_name);
  if (const std::optional<CsvHeader> header = FindStepsHeader(text)) {
    return ReadSteps(text, *header, path.parent_path(), job.given.options().trust_remote_code());
  }
  const std::vector<Words> lines = WordsByLine(text);
  if (IsPeerAccessMatrix(lines) && !LooksLikeTopology(lines) && !LooksLikeNcclLog(lines)) {
    return BadInput(
        "this is the output of `nvidia-smi topo -p2p`, which shows no links; give that of "
        "`nvidia-smi topo -m`");
  }
  if (!job.model.empty() && !LooksLikeTopology(lines) && !LooksLikeNcclLog(lines)) {
    return BadInput(
        "it has no line that times a step, such as Megatron's `elapsed time per iteration`, "
        "torchtitan's `tps` or DeepSpeed's `CurrSamplesPerSec`. Megatron prints those on its last "
        "rank, so give that node's output too, in the same file");
  }
  if (!LooksLikeTopology(lines)) return ReadNcclLog(lines, file_name);
  SW_ASSIGN_OR_RETURN(v1::Measurements matrix, ReadTopology(lines));
  if (!LooksLikeNcclLog(lines)) {
    if (matrix.topology().has_nvlinks()) return matrix;
    return BadInput(
        "its legend has no NV#, so it may be the output of `nvidia-smi topo -mp`, which hides "
        "NVLinks; give the whole output of `nvidia-smi topo -m`");
  }
  // Job scripts often print one before the other.
  SW_ASSIGN_OR_RETURN(v1::Measurements both, ReadNcclLog(lines, file_name));
  both.MergeFrom(matrix);
  return both;
}

}  // namespace

absl::StatusOr<v1::Measurements> ReadMeasurements(const std::string& path, const LoggedJob& job) {
  SW_ASSIGN_OR_RETURN(v1::Measurements measurements, At(Printable(path), FromFile(path, job)));
  measurements.set_name(Printable(path));
  return measurements;
}

}  // namespace shardwright
