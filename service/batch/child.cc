#include "service/batch/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "formats/io/digest.h"

namespace shardwright::batch {
namespace {

constexpr int kCannotStart = 127;

struct Pipe {
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() {
    for (int& end : ends) Close(end);
  }

  static void Close(int& end) {
    if (end >= 0) close(end);
    end = -1;
  }

  void ReadSome() {
    std::array<char, 1 << 16> buffer;
    const ssize_t count = read(ends[0], buffer.data(), buffer.size());
    if (count > 0) text.append(buffer.data(), count);
    if (count == 0 || (count < 0 && errno != EINTR)) Close(ends[0]);
  }

  std::array<int, 2> ends = {-1, -1};  // To read, and to write.
  std::string text;
};

// After fork() in a process with threads, so it must not allocate. posix_spawn() cannot tie the
// child's life to its parent's.
[[noreturn]] void Become(char* const* argv, const char* folder, pid_t parent, int output,
                         int errors, const MemoryCap& cap) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
      dup2(output, STDOUT_FILENO) >= 0 && dup2(errors, STDERR_FILENO) >= 0 &&
      dup2(open("/dev/null", O_RDONLY), STDIN_FILENO) >= 0 && chdir(folder) == 0) {
    cap.Apply();
    execv(kThisProgram, argv);
  }
  _exit(kCannotStart);
}

// False if it was interrupted first.
bool ReadToTheEnd(Pipe& output, Pipe& errors) {
  constexpr int kPollMilliseconds = 50;
  while (output.ends[0] >= 0 || errors.ends[0] >= 0) {
    if (Interrupted()) return false;
    std::array<pollfd, 2> ready = {{{output.ends[0], POLLIN, 0}, {errors.ends[0], POLLIN, 0}}};
    if (poll(ready.data(), ready.size(), kPollMilliseconds) <= 0) continue;
    if (ready[0].revents != 0) output.ReadSome();
    if (ready[1].revents != 0) errors.ReadSome();
  }
  return true;
}

std::string Explain(int status, std::string_view errors) {
  std::string last;
  for (std::string_view line : absl::StrSplit(errors, '\n', absl::SkipWhitespace())) {
    if (absl::ConsumePrefix(&line, "error: ") || line.starts_with("internal error: ")) {
      return Printable(line);
    }
    last = ", after " + Quote(line);
  }
  if (WIFEXITED(status)) {
    return WEXITSTATUS(status) == kCannotStart
               ? "its process could not start" + last
               : absl::StrCat("its process exited with ", WEXITSTATUS(status), last);
  }
  return absl::StrCat(
      "its process was ended by signal ", WTERMSIG(status), last,
      WTERMSIG(status) == SIGKILL ? "; if memory ran out, give a smaller --parallel" : "");
}

// As main() says it; or the C++ library, when there is no room for a thread's stack; or the Python
// that captures a model, its loader or PyTorch, which may simply crash.
bool SaysOutOfMemory(std::string_view error) {
  const auto says = [&](std::string_view words) { return absl::StrContains(error, words); };
  return error == "out of memory" || says(std::generic_category().message(EAGAIN)) ||
         std::ranges::any_of(
             std::array{"MemoryError", "bad_alloc", "allocate memory", "failed to map segment",
                        "cannot map zero-fill", "transformers, was ended by signal"},
             says);
}

}  // namespace

absl::StatusOr<ChildResult> RunChild(std::vector<std::string> arguments,
                                     const std::filesystem::path& folder, const MemoryCap& cap) {
  arguments.insert(arguments.begin(), "shardwright");
  std::vector<char*> argv(arguments.size() + 1, nullptr);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  Pipe output, errors;
  const pid_t parent = getpid();
  const pid_t child =
      pipe2(output.ends.data(), O_CLOEXEC) == 0 && pipe2(errors.ends.data(), O_CLOEXEC) == 0
          ? fork()
          : -1;
  if (child < 0) return absl::ErrnoToStatus(errno, "its process could not start");
  if (child == 0) Become(argv.data(), folder.c_str(), parent, output.ends[1], errors.ends[1], cap);
  Pipe::Close(output.ends[1]);
  Pipe::Close(errors.ends[1]);

  if (!ReadToTheEnd(output, errors)) kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return absl::ErrnoToStatus(errno, "its process was lost");
  }
  if (Interrupted()) return absl::CancelledError("interrupted");
  ChildResult result{.output = std::move(output.text)};
  if (WIFEXITED(status)) result.exit_code = WEXITSTATUS(status);
  if (result.exit_code != 0) result.error = Explain(status, errors.text);
  for (std::string_view line : absl::StrSplit(errors.text, '\n')) {
    if (absl::ConsumePrefix(&line, "warning: ")) result.warnings.push_back(Printable(line));
  }
  result.out_of_memory = SaysOutOfMemory(result.error);
  return result;
}

}  // namespace shardwright::batch
