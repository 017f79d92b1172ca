// A process that answers one call. Being a process, it can be held to a share of memory and be
// stopped at once, and a fault in it costs only that call.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "service/api/frame.h"
#include "service/server/core/bytes.h"

namespace shardwright {

struct WorkOrder {
  std::string method;
  Bytes request;
  int threads = 1;
  int64_t memory_bytes = 0, message_bytes = 0;
};

// For one thread. Destroying it ends the work.
class Worker {
 public:
  struct Output {
    Frame kind;  // Never kError.
    std::string bytes;
  };

  static absl::StatusOr<std::unique_ptr<Worker>> Start(WorkOrder order);
  // Has one process wait for the next Start(), so that a call does not wait for the program to
  // load. The calling thread must last as long as the server.
  static void Prepare();
  virtual ~Worker() = default;

  // Nothing if no whole frame comes in about that time. An error or a result is the last.
  virtual absl::StatusOr<std::optional<Output>> Next(std::chrono::milliseconds wait) = 0;

  // Asks for the best answer so far.
  virtual void Hurry() = 0;
};

// What goes over the socket that is the worker's standard input: a WorkHeader, the method and the
// request; and back, a FrameHeader before each frame. When the input ends, the worker hurries.
struct WorkHeader {
  int64_t threads, memory_bytes, message_bytes, method_size, request_size;
};
struct FrameHeader {
  int64_t kind, size;
};
inline constexpr char kWorkerVerb[] = "serve-one-call";
inline constexpr int kExitOutOfMemory = 75;

// The worker's side.
[[noreturn]] void WorkerMain();

}  // namespace shardwright
