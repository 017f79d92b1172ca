// The server that does a batch's searches: whether it is there, and which program it runs.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "service/batch/report.h"
#include "service/flags/arguments.h"

namespace shardwright::batch {

// Thread-safe. An error is one that any job would get.
class Remote {
 public:
  explicit Remote(Arguments arguments) : arguments_(std::move(arguments)) {}

  // Makes one call, with the usual retries.
  absl::Status Probe();
  // Also waits out a restart, until the call's timeout, unless the user has given --retries. Once
  // it has failed, it fails at once.
  absl::Status Await(Progress& progress);

  // Its digest, as of the last answer. Absent until there has been one.
  std::optional<std::string> program() const;

 private:
  absl::Status Ask(const Arguments& arguments);

  const Arguments arguments_;
  std::mutex awaiting_;
  absl::Status failure_;
  mutable std::mutex mutex_;
  std::optional<std::string> program_;
};

}  // namespace shardwright::batch
