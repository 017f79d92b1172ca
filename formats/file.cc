#include "formats/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <boost/locale/encoding_utf.hpp>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright {
namespace {

absl::Status Failed(std::string_view action) {
  return BadInput("cannot ", action, ": ", std::generic_category().message(errno));
}

absl::Status WriteAll(const std::string& path, int flags, ByteStream& contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666);
  if (file < 0) return Failed("write");
  const absl::Cleanup closer = [file] { close(file); };
  while (true) {
    SW_ASSIGN_OR_RETURN(std::string_view block, contents());
    if (block.empty()) break;
    while (!block.empty()) {
      const ssize_t written = write(file, block.data(), block.size());
      if (written < 0 && errno != EINTR) return Failed("write");
      if (written > 0) block.remove_prefix(written);
    }
  }
  return (flags & O_CREAT) != 0 && fsync(file) != 0 ? Failed("write") : absl::OkStatus();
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
  namespace fs = std::filesystem;
  static std::atomic<int> next_temporary = 0;
  std::error_code error;
  // A device or a pipe cannot be replaced; a link stays a link.
  if (fs::exists(path, error) && !fs::is_regular_file(path, error)) {
    return WriteAll(path, 0, contents);
  }
  fs::path target = fs::weakly_canonical(path, error);
  if (error) target = path;
  const std::string temporary =
      target.parent_path() / absl::StrCat(".shardwright.", getpid(), ".", next_temporary++);
  absl::Status status = WriteAll(temporary, O_CREAT | O_TRUNC | O_NOFOLLOW, contents);
  if (status.ok() && rename(temporary.c_str(), target.c_str()) != 0) status = Failed("write");
  if (!status.ok()) unlink(temporary.c_str());
  return status;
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
