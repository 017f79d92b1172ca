#include "formats/import/python_capture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/digest.h"
#include "formats/io/json.h"
#include "formats/io/temporary_file.h"

namespace shardwright {
namespace {

enum PythonExit : uint8_t {
  kCaptured = 0,
  kRefused = 2,
  kCannotBuild = 3,
  kNoPackage = 126,
  kNoPython = 127
};

// Nothing is imported from the working directory or the model's folder. The package is loaded by
// its path, since the folder around it may hold another Python's libraries.
constexpr char kBootstrap[] = R"(
import os, sys
package, origin = sys.argv[1:3]
barred = {os.path.realpath(each) for each in (".", origin)}
sys.path[:] = [each for each in sys.path if os.path.realpath(each) not in barred]
from importlib import util
if sys.version_info < (3, 10) or not (package or util.find_spec("shardwright")):
    sys.exit(126)
if package:
    spec = util.spec_from_file_location("shardwright", os.path.join(package, "__init__.py"))
    sys.modules["shardwright"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shardwright"])
from shardwright._capture.config_process import main
main(*sys.argv[2:])
)";

// A file with no name, which children inherit.
class MemoryFile {
 public:
  MemoryFile() {
    const int first = memfd_create("shardwright", 0);
    file_ = fcntl(first, F_DUPFD, STDERR_FILENO + 1);  // Even if a standard stream is closed.
    close(first);
  }
  ~MemoryFile() { close(file_); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  int file() const { return file_; }

  std::string Read() const {
    std::string text;
    std::array<char, 1 << 16> block;
    for (ssize_t count = 0;
         (count = pread(file_, block.data(), block.size(), std::ssize(text))) > 0;) {
      text.append(block.data(), count);
    }
    return text;
  }

 private:
  int file_;
};

// The Python package of this binary's wheel or checkout, or nothing.
std::string OwnPackage() {
  std::error_code error;
  std::filesystem::path above = std::filesystem::read_symlink(kThisProgram, error);
  for (int up = 0; up < 2; ++up) above = above.parent_path();
  if (above.filename() == "_bundle") return above.parent_path();  // PACKAGE/_bundle/bin/shardwright
  for (int up = 0; up < 2; ++up) above = above.parent_path();
  if (above.filename() != "bazel-out") return "";  // ROOT/bazel-out/CONFIG/bin/service/shardwright
  return std::filesystem::canonical(above.parent_path() / "python/shardwright", error);
}

// Returns its status, as from waitpid(). All that it prints goes to `log`.
absl::StatusOr<int> RunToItsEnd(std::vector<std::string> words, const MemoryFile& log) {
  std::vector<char*> argv(words.size() + 1, nullptr);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the child would leave no status.
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "Python could not start");
  if (child == 0) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        dup2(log.file(), STDOUT_FILENO) >= 0 && dup2(log.file(), STDERR_FILENO) >= 0 &&
        dup2(open("/dev/null", O_RDONLY), STDIN_FILENO) >= 0) {
      execvp(argv[0], argv.data());
    }
    _exit(kNoPython);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return absl::ErrnoToStatus(errno, "Python was lost");
  }
  return status;
}

absl::Status DescribeCrash(const std::string& python, int status, const std::string& log) {
  std::string last;
  for (const std::string_view line : absl::StrSplit(log, '\n', absl::SkipWhitespace())) {
    last = ", after " + Quote(line);
  }
  return BadInput(Quote(python), ", which was to build the model with transformers, ",
                  WIFEXITED(status) ? absl::StrCat("exited with ", WEXITSTATUS(status))
                                    : absl::StrCat("was ended by signal ", WTERMSIG(status)),
                  last);
}

}  // namespace

absl::StatusOr<std::string> CaptureInPython(const CaptureRequest& request) {
  const char* named = std::getenv("SHARDWRIGHT_PYTHON");
  const std::string python = named != nullptr && *named != '\0' ? named : "python3";
  SW_ASSIGN_OR_RETURN(const std::string options, ToJson(request.options));
  SW_ASSIGN_OR_RETURN(const std::string call, request.call ? ToJson(*request.call) : "null");
  const MemoryFile question, answer, log;
  SW_RETURN_IF_ERROR(WriteAll(
      question.file(),
      absl::StrCat(R"({"config":)", request.config, R"(,"options":)", options, R"(,"call":)", call,
                   R"(,"assume_sizes":)", request.assume_sizes ? "true" : "false", "}")));
  SW_ASSIGN_OR_RETURN(
      const int status,
      RunToItsEnd({python, "-c", kBootstrap, OwnPackage(), request.origin, request.commit,
                   absl::StrCat(question.file()), absl::StrCat(answer.file())},
                  log));
  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  if (code == kNoPython || code == kNoPackage) {
    return absl::UnimplementedError(absl::StrCat(
        "Any other model needs Python 3.10 or later, but ", Quote(python),
        code == kNoPython ? " cannot be run" : " is older or lacks the shardwright package",
        ": install Python, then `pip install torch transformers` and Shardwright's wheel"));
  }
  std::string text = answer.Read();
  if (!text.empty()) {
    if (code == kCaptured) return text;
    if (code == kRefused) return BadInput(text);
    if (code == kCannotBuild) return absl::UnimplementedError(text);
  }
  return DescribeCrash(python, status, log.Read());
}

}  // namespace shardwright
