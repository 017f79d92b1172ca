// What a job's plan depends on: this program, the flags, and the contents of the model, the
// cluster and any trainer's file. Paths and times do not count, so a folder may be moved or mounted
// elsewhere.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "formats/import/hub/fetch.h"
#include "formats/import/jobs.h"

namespace shardwright::batch {

// The file that `plan` reads as the job's model, when it runs in `folder`.
std::filesystem::path ModelOf(const JobLine& job, const std::filesystem::path& folder);

// Thread-safe. A file is read again only if it has been written to. The hub is asked once for each
// name, so that all the jobs of a run get the same config.
class Fingerprints {
 public:
  explicit Fingerprints(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // An error if the model cannot be read.
  absl::StatusOr<std::string> Of(const JobLine& job);

  // Of its export, which follows from the plan in this file and the export's own flags.
  absl::StatusOr<std::string> OfExport(const JobLine& job, const std::filesystem::path& plan);

  // The MODEL for which Of() holds: a hub name gets the commit that was fetched.
  std::string Pinned(const JobLine& job);

 private:
  using Version = std::tuple<std::string, uintmax_t, std::filesystem::file_time_type>;

  absl::StatusOr<std::string> OfModel(const JobLine& job);
  absl::StatusOr<std::string> OfFile(const std::filesystem::path& path);
  absl::StatusOr<hub::Config> Fetched(const hub::Name& name);

  const std::filesystem::path folder_;
  std::mutex mutex_;
  std::map<Version, std::string> digests_;
  std::map<std::string, absl::StatusOr<hub::Config>> configs_;
};

}  // namespace shardwright::batch
