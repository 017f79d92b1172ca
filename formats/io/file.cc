#include "formats/io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/io/temporary_file.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

absl::Status AppendAll(ByteStream& stream, std::string& bytes) {
  return ForEachBlock(stream, [&](std::string_view block) {
    bytes += block;
    return absl::OkStatus();
  });
}

// A device or a pipe cannot be replaced.
bool IsWrittenInPlace(const std::string& path) {
  std::error_code error;
  return fs::exists(path, error) && !fs::is_regular_file(path, error);
}

// A link stays a link.
fs::path Resolved(const std::string& path) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(path, error);
  return error ? fs::path(path) : target;
}

}  // namespace

absl::Status GitLfsPointerError() {
  return BadInput("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  SW_ASSIGN_OR_RETURN(ByteStream stream, OpenFile(path, kMaxFileBytes));
  std::string contents;
  std::error_code no_size;
  if (const size_t size = std::filesystem::file_size(path, no_size); !no_size) {
    contents.reserve(size);
  }
  SW_RETURN_IF_ERROR(AppendAll(stream, contents));
  if (contents.find_first_not_of(" \t\r\n\xEF\xBB\xBF") == std::string::npos) {
    return BadInput("the file is empty");
  }
  if (DecodeText(std::string_view(contents).substr(0, 100)).starts_with(kGitLfsPointer)) {
    return GitLfsPointerError();
  }
  return contents;
}

absl::Status WriteFileAtomically(const std::string& path, std::string_view contents) {
  return WriteFileAtomically(path, StreamOf(contents));
}

absl::Status WriteFileAtomically(const std::string& path, ByteStream contents) {
  if (IsWrittenInPlace(path)) {
    const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (file < 0) return CannotWrite(errno);
    const absl::Cleanup closer = [file] { close(file); };
    return ForEachBlock(contents, [file](std::string_view block) { return WriteAll(file, block); });
  }
  TemporaryFile file(Resolved(path));
  SW_RETURN_IF_ERROR(file.Open());
  SW_RETURN_IF_ERROR(
      ForEachBlock(contents, [&](std::string_view block) { return file.Write(block); }));
  return file.Commit();
}

absl::Status CheckWritable(const std::string& path) {
  if (path.empty()) return BadInput("cannot write: the name is empty");
  if (std::error_code error; fs::is_directory(path, error)) return CannotWrite(EISDIR);
  if (access(path.c_str(), W_OK) != 0 && errno != ENOENT) return CannotWrite(errno);
  if (IsWrittenInPlace(path)) return absl::OkStatus();
  TemporaryFile trial(Resolved(path));
  SW_RETURN_IF_ERROR(trial.Open());
  return trial.Write("\n");
}

absl::Status WriteStandardOutput(std::string_view text) {
  return At("standard output", WriteAll(STDOUT_FILENO, text));
}

std::string DecodeText(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  ByteStream stream = AsUtf8(StreamOf(bytes));
  AppendAll(stream, text).IgnoreError();  // Only a file can fail.
  return text;
}

}  // namespace shardwright
