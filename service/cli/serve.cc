#include <glog/logging.h>
#include <malloc.h>
#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <iostream>

#include "base/memory_cap.h"
#include "base/status.h"
#include "base/text.h"
#include "service/api/address.h"
#include "service/cli/verbs.h"
#include "service/flags/flag_values.h"
#include "service/server/server.h"

namespace shardwright {
namespace {

absl::StatusOr<Capacity> MakeCapacity(const Arguments& arguments) {
  Capacity::Overrides overrides;
  if (arguments.max_calls) {
    SW_ASSIGN_OR_RETURN(overrides.calls, Whole("--max-calls", arguments.max_calls, 1));
  }
  if (arguments.max_queue) {
    SW_ASSIGN_OR_RETURN(overrides.queue, Whole("--max-queue", arguments.max_queue, 0));
  }
  if (const auto& text = arguments.max_cache) {
    SW_ASSIGN_OR_RETURN(overrides.cache_bytes, SizeOrZero("--max-cache", *text));
  }
  if (const auto& text = arguments.max_message) {
    SW_ASSIGN_OR_RETURN(overrides.message_bytes, Size("--max-message", *text));
  }
  SW_ASSIGN_OR_RETURN(const int64_t memory, MemoryToShare(arguments.max_memory));
  SW_ASSIGN_OR_RETURN(const int cores, ThreadCount(arguments));
  SW_ASSIGN_OR_RETURN(const Capacity capacity, Capacity::Of(cores, memory, overrides));
  LOG_IF(WARNING, overrides.message_bytes > capacity.message_bytes)
      << "--max-message is lowered to a sixteenth of the memory";
  return capacity;
}

absl::Status CheckExposure(const Arguments& arguments) {
  if (arguments.tls_cert.has_value() != arguments.tls_key.has_value() ||
      (arguments.tls_client_ca && !arguments.tls_cert)) {
    return BadInput("TLS needs both --tls-cert and --tls-key");
  }
  if (IsLoopback(arguments.listen)) return absl::OkStatus();
  if (!arguments.token_file && !arguments.tls_client_ca) {
    if (!arguments.allow_unauthenticated) {
      return BadInput("anyone who can reach ", Quote(arguments.listen),
                      " could use the server; give --token-file or --tls-client-ca, or else "
                      "--allow-unauthenticated");
    }
    LOG(WARNING) << "there is no authentication: anyone who can reach the server can use it";
  }
  LOG_IF(WARNING, !arguments.tls_cert) << "there is no TLS: graphs and tokens travel in the clear";
  return absl::OkStatus();
}

absl::StatusOr<ServerOptions> MakeOptions(const Arguments& arguments) {
  for (const auto& [flag, address] : {std::pair("--listen", Arguments::Text(arguments.listen)),
                                      std::pair("--health-listen", arguments.health_listen),
                                      std::pair("--metrics-listen", arguments.metrics_listen)}) {
    if (address) SW_RETURN_IF_ERROR(CheckAddress(flag, *address));
  }
  SW_RETURN_IF_ERROR(CheckExposure(arguments));
  SW_ASSIGN_OR_RETURN(const Capacity capacity, MakeCapacity(arguments));
  return ServerOptions{
      arguments.listen,
      arguments.health_listen,
      arguments.metrics_listen,
      {arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca, arguments.token_file},
      capacity};
}

// Returns the signals that stop it. They are blocked before any thread starts.
sigset_t PrepareProcess() {
  // Large messages go back to the system when they are freed.
  mallopt(M_MMAP_THRESHOLD, 256 << 10);
  mallopt(M_TRIM_THRESHOLD, 4 << 20);
  // Each rank of a job has a connection of its own.
  if (rlimit files = {}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, a worker's exit status would be lost.
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGINT);
  sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  return stop;
}

bool Signalled(const sigset_t& signals, std::chrono::milliseconds wait) {
  const timespec time = {wait.count() / 1000, wait.count() % 1000 * 1'000'000};
  return sigtimedwait(&signals, nullptr, &time) > 0;
}

}  // namespace

absl::StatusOr<ExitCode> Serve(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const ServerOptions given, MakeOptions(arguments));
  SW_ASSIGN_OR_RETURN(const double delay,
                      Number("--drain-delay", arguments.drain_delay.value_or("0")));
  const sigset_t stop = PrepareProcess();
  SW_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(given));
  const ServerOptions& bound = server->options();
  LOG(INFO) << bound.capacity.ToString();
  std::cout << "listening on " << Printable(bound.address) << "\n";
  if (bound.health_address) std::cout << "health on " << Printable(*bound.health_address) << "\n";
  if (bound.metrics_address) {
    std::cout << "metrics on " << Printable(*bound.metrics_address) << "\n";
  }
  std::cout << std::flush;
  while (!Signalled(stop, std::chrono::seconds(1))) server->Refresh();

  server->SetNotServing();
  LOG(INFO) << "not ready; draining in " << FormatSeconds(delay);
  // A second signal cuts the delay short, unless it is the echo that reaches a process's group.
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  for (int refreshes = 1;
       waited() < delay && !(Signalled(stop, std::chrono::milliseconds(20)) && waited() > 1);) {
    if (waited() < refreshes) continue;
    server->Refresh();  // It still takes calls, so a token can still be revoked.
    refreshes = static_cast<int>(waited()) + 1;
  }
  server = nullptr;
  LOG(INFO) << "drained";
  return kExitDone;
}

}  // namespace shardwright
