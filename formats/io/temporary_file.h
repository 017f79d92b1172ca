// A file that is written under a hidden name and then takes its own in one step.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"

namespace shardwright {

// Any number of processes, on any number of machines, may write in one folder at once. Messages do
// not repeat the path.
class TemporaryFile {
 public:
  explicit TemporaryFile(std::filesystem::path target) : target_(std::move(target)) {}
  // Removes the file, unless it was committed.
  ~TemporaryFile();
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  absl::Status Open();
  absl::Status Write(std::string_view bytes) const;
  // Syncs, and replaces the target. If that is a link, the link itself is replaced.
  absl::Status Commit();

 private:
  std::filesystem::path target_, path_;
  int file_ = -1;
};

// Removes the temporary files that killed processes have left in `folder`, and none that is in use.
void RemoveAbandonedFiles(const std::filesystem::path& folder);

absl::Status WriteAll(int file, std::string_view bytes);

// "cannot write", and the cause that an errno stands for.
absl::Status CannotWrite(int error);

// Whether that cause is a full disk or an exceeded quota.
bool IsDiskFull(const absl::Status& status);

}  // namespace shardwright
