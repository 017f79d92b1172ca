#include "formats/io/temporary_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <random>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace shardwright {
namespace {

constexpr std::string_view kPrefix = ".shardwright.";
constexpr size_t kRandomDigits = 16;

bool IsTemporary(std::string_view name) {
  return absl::ConsumePrefix(&name, kPrefix) && name.size() == kRandomDigits &&
         std::ranges::all_of(name, absl::ascii_isxdigit);
}

// A writer holds a lock from before its first byte until the file has its name.
bool IsAbandoned(int file) {
  constexpr time_t kSecondsToLock = 60;
  struct stat info = {};
  return fstat(file, &info) == 0 && S_ISREG(info.st_mode) &&
         (info.st_size > 0 || time(nullptr) - info.st_mtime > kSecondsToLock) &&
         flock(file, LOCK_SH | LOCK_NB) == 0;
}

}  // namespace

TemporaryFile::~TemporaryFile() {
  if (file_ < 0) return;
  if (!path_.empty()) unlink(path_.c_str());
  close(file_);
}

absl::Status TemporaryFile::Open() {
  // A process id would not do: in containers that share a volume, every one is 1.
  std::random_device random;
  path_ = target_.parent_path() / absl::StrFormat("%s%08x%08x", kPrefix, random(), random());
  file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file_ < 0) return CannotWrite(errno);
  if (struct stat old = {}; stat(target_.c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
    fchmod(file_, old.st_mode & ACCESSPERMS);  // A private file stays private.
  }
  flock(file_, LOCK_EX);  // Where there are no locks, no file counts as abandoned.
  return absl::OkStatus();
}

absl::Status TemporaryFile::Write(std::string_view bytes) const { return WriteAll(file_, bytes); }

absl::Status TemporaryFile::Commit() {
  if (fsync(file_) != 0 || rename(path_.c_str(), target_.c_str()) != 0) return CannotWrite(errno);
  path_.clear();
  return absl::OkStatus();
}

void RemoveAbandonedFiles(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::filesystem::path& path = entry->path();
    if (!IsTemporary(path.filename().string())) continue;
    const int file = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) continue;
    if (IsAbandoned(file)) unlink(path.c_str());
    close(file);
  }
}

absl::Status WriteAll(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return CannotWrite(errno);
    if (written > 0) bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status CannotWrite(int error) {
  return BadInput("cannot write: ", std::generic_category().message(error));
}

bool IsDiskFull(const absl::Status& status) {
  return status.message().ends_with(CannotWrite(ENOSPC).message()) ||
         status.message().ends_with(CannotWrite(EDQUOT).message());
}

}  // namespace shardwright
