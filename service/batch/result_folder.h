// The output folder of a batch, which any number of processes may share without locks.
//
//   NAME.plan.json         A result. So is an export, such as NAME.megatron.sh.
//   NAME.plan.json.stale   An earlier one, while the job has no current result. An export that was
//                          edited stays under such a name.
//   .batch/DIGEST          A receipt: the fingerprint of the job that gave the result whose name
//                          and bytes have this digest.
//
// A receipt is written before its result. So whenever a process dies, and whichever of two writers
// comes last, a result that can be seen has its receipt, and a damaged one has none.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace shardwright::batch {

// Thread-safe. A name is that of a result's file, and must be safe as such.
class ResultFolder {
 public:
  struct Result {
    std::string contents, fingerprint;
  };

  explicit ResultFolder(std::filesystem::path path) : path_(std::move(path)) {}

  // Makes the folder, checks that it takes files, and clears what killed processes have left.
  absl::Status Prepare() const;

  static std::string PlanName(const std::string& job) { return job + ".plan.json"; }
  std::filesystem::path File(const std::string& name) const { return path_ / name; }
  std::filesystem::path StaleFile(const std::string& name) const;

  // Whether the job has a result that `is_current`. A stale one that is current again comes back;
  // one that is not current is set aside.
  absl::StatusOr<bool> Reconcile(const std::string& name,
                                 absl::FunctionRef<bool(const Result&)> is_current) const;

  absl::Status Save(const std::string& name, const Result& result) const;

 private:
  std::filesystem::path Receipt(const std::string& name, const std::string& contents) const;
  std::optional<Result> Load(const std::string& name, const std::filesystem::path& file) const;
  void RemoveStale(const std::string& name, const std::string& current) const;

  const std::filesystem::path path_;
};

}  // namespace shardwright::batch
