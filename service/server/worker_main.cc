#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <new>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/memory_cap.h"
#include "base/text.h"
#include "formats/io/temporary_file.h"
#include "service/handlers/local_api.h"
#include "service/server/core/worker.h"

namespace shardwright {
namespace {

constexpr int kNiceness = 5;  // So that the server's own threads answer first.
// A status travels in trailers, which peers cap at about 8 KB once it is percent-encoded.
constexpr size_t kMaxErrorBytes = 2000;

std::atomic<bool> hurried = false;

// If the server has gone, so does the worker.
void Receive(char* buffer, size_t size) {
  while (size > 0) {
    const ssize_t count = read(STDIN_FILENO, buffer, size);
    if (count <= 0) _exit(1);
    buffer += count;
    size -= count;
  }
}

std::string Receive(int64_t size) {
  std::string text(size, '\0');
  Receive(text.data(), text.size());
  return text;
}

void Send(Frame kind, std::string_view body) {
  const FrameHeader header{static_cast<int64_t>(kind), std::ssize(body)};
  const std::string_view head(reinterpret_cast<const char*>(&header), sizeof(header));
  if (!WriteAll(STDIN_FILENO, head).ok() || !WriteAll(STDIN_FILENO, body).ok()) _exit(1);
}

absl::StatusOr<std::string> Work(const WorkHeader& header) try {
  const std::string method = Receive(header.method_size);
  std::string request = Receive(header.request_size);
  std::thread([] {
    char unused = 0;
    hurried = read(STDIN_FILENO, &unused, 1) <= 0;
  }).detach();
  absl::StatusOr<std::string> response = Answer(
      method, std::move(request),
      {.threads = static_cast<int>(header.threads), .hurried = [] { return hurried.load(); }},
      [&](Frame kind, const std::string& update) {
        if (std::ssize(update) <= header.message_bytes) Send(kind, update);
      });
  if (!response.ok() || std::ssize(*response) <= header.message_bytes) return response;
  return absl::ResourceExhaustedError(
      absl::StrCat("the response is over the server's limit of ",
                   FormatBytes(static_cast<double>(header.message_bytes)), " on a message"));
} catch (const std::bad_alloc&) {
  _exit(kExitOutOfMemory);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

// SIGINT and SIGTERM stay blocked, as they were in the server, which alone decides when to stop.
void WorkerMain() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "spare worker");
  setpriority(PRIO_PROCESS, 0, std::min(getpriority(PRIO_PROCESS, 0) + kNiceness, 19));
  WorkHeader header = {};
  Receive(reinterpret_cast<char*>(&header), sizeof(header));
  prctl(PR_SET_NAME, "shardwright");
  std::set_new_handler([] { _exit(kExitOutOfMemory); });
  MemoryCap(header.memory_bytes, header.threads).Apply();
  const absl::StatusOr<std::string> response = Work(header);
  if (response.ok()) {
    Send(Frame::kResult, *response);
  } else {
    const absl::Status& status = response.status();
    Send(Frame::kError,
         static_cast<char>(status.code()) + Printable(status.message().substr(0, kMaxErrorBytes)));
  }
  _exit(0);
}

}  // namespace shardwright
