#include "service/batch/result_folder.h"

#include "base/status.h"
#include "base/text.h"
#include "formats/io/digest.h"
#include "formats/io/file.h"
#include "formats/io/temporary_file.h"

namespace shardwright::batch {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kReceipts = ".batch";

// Unlike WriteFileAtomically(), it does not follow a link, which could lead out of the folder.
absl::Status Replace(const fs::path& path, std::string_view contents) {
  TemporaryFile file(path);
  SW_RETURN_IF_ERROR(file.Open());
  SW_RETURN_IF_ERROR(file.Write(contents));
  return file.Commit();
}

std::optional<std::string> ReadIfRegular(const fs::path& path) {
  if (std::error_code error; !fs::is_regular_file(path, error)) return std::nullopt;
  absl::StatusOr<std::string> contents = ReadFile(path);
  return contents.ok() ? std::optional(*std::move(contents)) : std::nullopt;
}

// It is no error if another process has just done the same.
absl::Status Move(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return At(Printable(to.string()), CannotWrite(error.value()));
}

}  // namespace

absl::Status ResultFolder::Prepare() const {
  std::error_code error;
  fs::create_directories(path_ / kReceipts, error);
  if (error) return CannotWrite(error.value());
  RemoveAbandonedFiles(path_);
  RemoveAbandonedFiles(path_ / kReceipts);
  return TemporaryFile(PlanFile("")).Open();
}

fs::path ResultFolder::PlanFile(const std::string& name) const {
  return path_ / (name + ".plan.json");
}

fs::path ResultFolder::StaleFile(const std::string& name) const {
  return PlanFile(name) += ".stale";
}

absl::StatusOr<bool> ResultFolder::Reconcile(
    const std::string& name, absl::FunctionRef<bool(const Result&)> is_current) const {
  const fs::path plan = PlanFile(name);
  const fs::path stale = StaleFile(name);
  std::error_code error;
  // Asked first: a result that another process writes meanwhile is not set aside.
  const bool present = fs::is_regular_file(plan, error);
  if (const std::optional<Result> result = Load(name, plan); result && is_current(*result)) {
    RemoveStale(name, result->plan);
    return true;
  }
  if (const std::optional<Result> result = Load(name, stale); result && is_current(*result)) {
    SW_RETURN_IF_ERROR(Move(stale, plan));
    return true;
  }
  if (present) SW_RETURN_IF_ERROR(Move(plan, stale));
  return false;
}

absl::Status ResultFolder::Save(const std::string& name, const Result& result) const {
  const fs::path receipt = Receipt(name, result.plan);
  absl::Status status = Replace(receipt, result.fingerprint);
  if (status.ok()) status = Replace(PlanFile(name), result.plan);
  if (status.ok()) RemoveStale(name, result.plan);
  return At(Printable(PlanFile(name).string()), status);
}

fs::path ResultFolder::Receipt(const std::string& name, const std::string& plan) const {
  return path_ / kReceipts / Digest(name + Digest(plan));
}

std::optional<ResultFolder::Result> ResultFolder::Load(const std::string& name,
                                                       const fs::path& file) const {
  std::optional<std::string> plan = ReadIfRegular(file);
  if (!plan) return std::nullopt;
  std::optional<std::string> fingerprint = ReadIfRegular(Receipt(name, *plan));
  if (!fingerprint) return std::nullopt;
  return Result{*std::move(plan), *std::move(fingerprint)};
}

void ResultFolder::RemoveStale(const std::string& name, const std::string& current_plan) const {
  std::error_code error;
  const std::optional<std::string> stale = ReadIfRegular(StaleFile(name));
  if (stale && *stale != current_plan) fs::remove(Receipt(name, *stale), error);
  fs::remove(StaleFile(name), error);
}

}  // namespace shardwright::batch
