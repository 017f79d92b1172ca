#include "service/server/core/worker.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/digest.h"

namespace shardwright {
namespace {

absl::Status CannotStart(int error) {
  return absl::UnavailableError("the server could not start a worker: " +
                                std::generic_category().message(error));
}

struct Child {
  pid_t id;
  int socket;
};

absl::StatusOr<Child> Spawn() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return CannotStart(errno);
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  std::string program = "shardwright";
  std::string verb = kWorkerVerb;
  const std::array<char*, 3> words = {program.data(), verb.data(), nullptr};
  pid_t id = 0;
  const int error = posix_spawn(&id, kThisProgram, &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error == 0) return Child{id, ends[0]};
  close(ends[0]);
  return CannotStart(error);
}

std::mutex spare_mutex;
std::optional<Child> spare;

std::optional<Child> TakeSpare() {
  const std::scoped_lock lock(spare_mutex);
  const std::optional<Child> child = std::exchange(spare, std::nullopt);
  if (!child || waitpid(child->id, nullptr, WNOHANG) == 0) return child;
  close(child->socket);  // It was killed while it waited.
  return std::nullopt;
}

class Process final : public Worker {
 public:
  Process(pid_t id, int socket, WorkOrder order)
      : id_(id), socket_(socket), order_(std::move(order)) {
    const WorkHeader header{order_.threads, order_.memory_bytes, order_.message_bytes,
                            std::ssize(order_.method), std::ssize(*order_.request)};
    opening_ = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + order_.method;
    unsent_ = {opening_, *order_.request};
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() override {
    Reap();
    close(socket_);
    // Not after a cancel, which should leave the core free.
    if (static_cast<Frame>(header_.kind) == Frame::kResult && header_.size > 0) Prepare();
  }

  absl::StatusOr<std::optional<Output>> Next(std::chrono::milliseconds wait) override {
    pollfd ready = {.fd = socket_, .events = POLLIN};
    if (order_.request) ready.events |= POLLOUT;
    if (poll(&ready, 1, static_cast<int>(wait.count())) <= 0) return std::nullopt;
    if (order_.request) Send();
    if (!Fill(reinterpret_cast<char*>(&header_), sizeof(header_), header_filled_)) return Waiting();
    body_.resize(header_.size);
    if (!Fill(body_.data(), body_.size(), body_filled_)) return Waiting();
    header_filled_ = body_filled_ = 0;
    const auto kind = static_cast<Frame>(header_.kind);
    if (kind != Frame::kError) return Output{kind, std::exchange(body_, {})};
    return absl::Status(static_cast<absl::StatusCode>(body_[0]), body_.substr(1));
  }

  void Hurry() override {
    hurried_ = true;
    if (!order_.request) shutdown(socket_, SHUT_WR);
  }

 private:
  void Send() {
    for (std::string_view& part : unsent_) {
      while (!part.empty()) {
        const ssize_t count = send(socket_, part.data(), part.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count < 0) return;
        part.remove_prefix(count);
      }
    }
    order_.request = nullptr;
    if (hurried_) Hurry();
  }

  bool Fill(char* buffer, size_t size, size_t& filled) {
    while (filled < size) {
      const ssize_t count = recv(socket_, buffer + filled, size - filled, MSG_DONTWAIT);
      closed_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
      if (count <= 0) return false;
      filled += count;
    }
    return true;
  }

  absl::StatusOr<std::optional<Output>> Waiting() {
    if (!closed_) return std::nullopt;
    const int ending = Reap();
    if (WIFEXITED(ending) && WEXITSTATUS(ending) == kExitOutOfMemory) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the call needs more than the ", FormatBytes(static_cast<double>(order_.memory_bytes)),
          " of memory that this server gives to each; its operator can raise "
          "--max-memory or lower --max-calls"));
    }
    if (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL) {
      return absl::UnavailableError("the worker was killed");
    }
    return absl::InternalError(WIFSIGNALED(ending)
                                   ? absl::StrCat("the worker ended on signal ", WTERMSIG(ending))
                                   : absl::StrCat("the worker exited with ", WEXITSTATUS(ending)));
  }

  int Reap() {
    int ending = 0;
    if (id_ == 0) return ending;
    kill(id_, SIGKILL);
    while (waitpid(id_, &ending, 0) < 0 && errno == EINTR) continue;
    id_ = 0;
    return ending;
  }

  pid_t id_;
  int socket_;
  WorkOrder order_;  // Its request is dropped once it is sent.
  std::string opening_;
  std::array<std::string_view, 2> unsent_;
  FrameHeader header_ = {};
  std::string body_;
  size_t header_filled_ = 0, body_filled_ = 0;
  bool hurried_ = false, closed_ = false;
};

}  // namespace

void Worker::Prepare() {
  const std::scoped_lock lock(spare_mutex);
  if (spare) return;
  if (const absl::StatusOr<Child> child = Spawn(); child.ok()) spare = *child;
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(WorkOrder order) {
  std::optional<Child> child = TakeSpare();
  if (!child) {
    SW_ASSIGN_OR_RETURN(child, Spawn());
  }
  return std::make_unique<Process>(child->id, child->socket, std::move(order));
}

}  // namespace shardwright
