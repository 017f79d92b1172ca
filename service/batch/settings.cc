#include "service/batch/settings.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/memory_cap.h"
#include "base/status.h"
#include "base/text.h"
#include "service/flags/flag_values.h"

namespace shardwright::batch {
namespace {

namespace fs = std::filesystem;

// Each job holds two pipes, and a process may often open only 1,024 files.
constexpr int kMostParallel = 256;
constexpr int64_t kLeastJobBytes = 64 << 20;
// The batch keeps the program, and an eighth of the memory for the plans that it is reading.
constexpr int64_t kProgramBytes = 64 << 20;
constexpr int64_t kShares = 8;

absl::StatusOr<int64_t> MemoryForJobs(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const int64_t all, MemoryToShare(arguments.max_memory));
  const int64_t left = all - all / kShares - kProgramBytes;
  if (left >= kLeastJobBytes) return left;
  return BadInput("of ", FormatBytes(static_cast<double>(all)), ", a job would have less than ",
                  FormatBytes(kLeastJobBytes), "; raise --max-memory or the container's limit");
}

absl::Status ReadShard(const std::string& text, Settings& settings) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '/');
  if (parts.size() == 2 && absl::SimpleAtoi(parts[0], &settings.shard) &&
      absl::SimpleAtoi(parts[1], &settings.shards) && settings.shard >= 0 &&
      settings.shard < settings.shards) {
    return absl::OkStatus();
  }
  return BadInput("--shard is ", Quote(text), "; write I/N with I from 0 to N-1, such as 0/4");
}

std::vector<std::string> ServerFlags(const Arguments& a) {
  std::vector<std::string> flags;
  for (const auto& [flag, value] :
       {std::pair("--server", a.server), std::pair("--timeout", a.timeout),
        std::pair("--retries", a.retries), std::pair("--tls-server-name", a.tls_server_name)}) {
    if (value) flags.insert(flags.end(), {flag, *value});
  }
  for (const auto& [flag, file] :
       {std::pair("--tls-ca", a.tls_ca), std::pair("--tls-cert", a.tls_cert),
        std::pair("--tls-key", a.tls_key), std::pair("--token-file", a.token_file)}) {
    if (std::error_code error; file) flags.insert(flags.end(), {flag, fs::absolute(*file, error)});
  }
  if (a.tls) flags.emplace_back("--tls");
  if (a.allow_plaintext_token) flags.emplace_back("--allow-plaintext-token");
  return flags;
}

}  // namespace

absl::StatusOr<Settings> Settings::From(const Arguments& arguments) {
  if (arguments.out.empty()) return BadInput("--out is empty; name a folder");
  Settings settings{.server_flags = ServerFlags(arguments)};
  if (arguments.server) settings.remote = arguments;
  if (arguments.shard) SW_RETURN_IF_ERROR(ReadShard(*arguments.shard, settings));
  SW_ASSIGN_OR_RETURN(settings.threads, ThreadCount(arguments));
  SW_ASSIGN_OR_RETURN(const int64_t parallel, Whole("--parallel", arguments.parallel, 1));
  if (parallel > kMostParallel) return BadInput("--parallel may be at most ", kMostParallel);
  SW_ASSIGN_OR_RETURN(settings.memory_bytes, MemoryForJobs(arguments));
  settings.parallel =
      static_cast<int>(std::min<int64_t>({parallel > 0 ? parallel : settings.threads, kMostParallel,
                                          settings.memory_bytes / kLeastJobBytes}));
  std::error_code error;
  if (arguments.jobs != "/dev/stdin" && fs::is_regular_file(arguments.jobs, error)) {
    settings.folder = fs::path(arguments.jobs).parent_path();
  }
  if (settings.folder.empty()) settings.folder = ".";
  return settings;
}

}  // namespace shardwright::batch
