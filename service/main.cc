#include <glog/logging.h>
#include <malloc.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <iostream>
#include <new>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "service/cli/time_limit.h"
#include "service/cli/verbs.h"
#include "service/flags/arguments.h"
#include "service/handlers/search_thread.h"
#include "service/server/core/worker.h"

namespace shardwright {
namespace {

void SetUp(bool verbose) {
  FLAGS_logtostderr = true;
  if (verbose) FLAGS_v = 1;
  google::InitGoogleLogging("shardwright");
  // gRPC and protobuf log through Abseil, and repeat there what we report as an error.
  absl::InitializeLog();
  if (!verbose) absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);

  // Each pass of a search frees its tables and allocates them again. Keeping that memory in the
  // process saves faulting it in each time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);

  // In whichever thread or library it happens. `batch` knows its jobs' failures by these words.
  std::set_new_handler([] {
    std::fputs("error: out of memory\n", stderr);
    _exit(kExitInternal);
  });
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) try {
  if (argc == 2 && std::string_view(argv[1]) == shardwright::kWorkerVerb) {
    shardwright::SetUp(/*verbose=*/false);
    shardwright::WorkerMain();
  }
  const auto parsed = shardwright::ParseArguments(argc, argv);
  if (const auto* code = std::get_if<shardwright::ExitCode>(&parsed)) return *code;
  const auto& arguments = std::get<shardwright::Arguments>(parsed);
  shardwright::SetUp(arguments.verbose);
  shardwright::EndIfLateWithoutAnswer(arguments);
  const shardwright::ExitCode code = shardwright::RunVerb(arguments);
  if (shardwright::SearchIsLeftRunning()) _exit(code);  // No static is destroyed under it.
  return code;
} catch (const std::exception& error) {
  std::cerr << "internal error: " << error.what() << "\n";
  return shardwright::kExitInternal;
}
