#include "formats/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <boost/locale/encoding_utf.hpp>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/temporary_file.h"

namespace shardwright {
namespace {

absl::Status Copy(ByteStream& contents, absl::FunctionRef<absl::Status(std::string_view)> write) {
  while (true) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, contents());
    if (block.empty()) return absl::OkStatus();
    SW_RETURN_IF_ERROR(write(block));
  }
}

namespace fs = std::filesystem;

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
  while (true) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, stream());
    if (block.empty()) break;
    contents += block;
  }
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
    return Copy(contents, [file](std::string_view block) { return WriteAll(file, block); });
  }
  TemporaryFile file(Resolved(path));
  SW_RETURN_IF_ERROR(file.Open());
  SW_RETURN_IF_ERROR(Copy(contents, [&](std::string_view block) { return file.Write(block); }));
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
  const bool big = absl::ConsumePrefix(&bytes, "\xFE\xFF");
  if (!big && !absl::ConsumePrefix(&bytes, "\xFF\xFE")) {
    return std::string(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  }
  std::u16string units(bytes.size() / 2, 0);
  for (size_t i = 0; i < units.size(); ++i) {
    const auto byte = [&](bool second) {
      return static_cast<uint8_t>(bytes[2 * i + (second ? 1 : 0)]);
    };
    units[i] = static_cast<char16_t>(byte(!big) << 8 | byte(big));
  }
  return boost::locale::conv::utf_to_utf<char>(units);
}

}  // namespace shardwright
