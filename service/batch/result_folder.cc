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
  return TemporaryFile(File(PlanName(""))).Open();
}

fs::path ResultFolder::StaleFile(const std::string& name) const { return File(name) += ".stale"; }

absl::StatusOr<bool> ResultFolder::Reconcile(
    const std::string& name, absl::FunctionRef<bool(const Result&)> is_current) const {
  const fs::path file = File(name);
  const fs::path stale = StaleFile(name);
  std::error_code error;
  // Asked first: a result that another process writes meanwhile is not set aside.
  const bool present = fs::is_regular_file(file, error);
  if (const std::optional<Result> result = Load(name, file); result && is_current(*result)) {
    RemoveStale(name, result->contents);
    return true;
  }
  if (const std::optional<Result> result = Load(name, stale); result && is_current(*result)) {
    SW_RETURN_IF_ERROR(Move(stale, file));
    return true;
  }
  if (present) SW_RETURN_IF_ERROR(Move(file, stale));
  return false;
}

absl::Status ResultFolder::Save(const std::string& name, const Result& result) const {
  const fs::path receipt = Receipt(name, result.contents);
  absl::Status status = Replace(receipt, result.fingerprint);
  if (status.ok()) status = Replace(File(name), result.contents);
  if (status.ok()) RemoveStale(name, result.contents);
  return At(Printable(File(name).string()), status);
}

fs::path ResultFolder::Receipt(const std::string& name, const std::string& contents) const {
  return path_ / kReceipts / Digest(name + Digest(contents));
}

std::optional<ResultFolder::Result> ResultFolder::Load(const std::string& name,
                                                       const fs::path& file) const {
  std::optional<std::string> contents = ReadIfRegular(file);
  if (!contents) return std::nullopt;
  std::optional<std::string> fingerprint = ReadIfRegular(Receipt(name, *contents));
  if (!fingerprint) return std::nullopt;
  return Result{*std::move(contents), *std::move(fingerprint)};
}

void ResultFolder::RemoveStale(const std::string& name, const std::string& current) const {
  std::error_code error;
  const std::optional<std::string> stale = ReadIfRegular(StaleFile(name));
  const bool edited = stale && !fs::exists(Receipt(name, *stale), error);
  if (edited && !name.ends_with(PlanName(""))) return;
  if (stale && *stale != current) fs::remove(Receipt(name, *stale), error);
  fs::remove(StaleFile(name), error);
}

}  // namespace shardwright::batch
