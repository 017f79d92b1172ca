// fuzzer --seeds=FOLDER, or fuzzer --target=NAME --words=FILE [libFuzzer's arguments].
// tools/fuzz.sh runs both, in the working folder.
#include <algorithm>
#include <iostream>

#include "absl/base/config.h"
#include "absl/log/globals.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/io/file.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const char*, size_t));

namespace shardwright::fuzz {
namespace {

const Target* target = nullptr;
std::vector<std::string> words;
int64_t runs = 0, accepted = 0;

#ifndef ABSL_HAVE_ADDRESS_SANITIZER
// Ordinary objects report no coverage, and libFuzzer keeps only inputs that add some. So each of
// the first inputs to be accepted, the seeds among them, counts as new.
__attribute__((used, section("__libfuzzer_extra_counters"))) uint8_t counters[1024];
#endif

int Run(const char* data, size_t size) {
  Blame({data, size});
  ++runs;
  if (!target->run({data, size})) return 0;
#ifndef ABSL_HAVE_ADDRESS_SANITIZER
  if (accepted < std::ssize(counters)) counters[accepted] = 1;
#endif
  ++accepted;
  return 0;
}

int Main(int argc, char** argv) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // Protobuf logs what it cannot parse.
  for (std::string_view flag : std::span(argv, argc)) {
    if (absl::ConsumePrefix(&flag, "--seeds=")) {
      const absl::Status status = WriteSeeds(flag);
      if (!status.ok()) std::cerr << status.message() << "\n";
      return status.ok() ? 0 : 1;
    }
    if (absl::ConsumePrefix(&flag, "--words=")) {
      words = absl::StrSplit(ReadFile(std::string(flag)).value(), '\n');
    } else if (absl::ConsumePrefix(&flag, "--target=")) {
      const Target* found = std::ranges::find(kTargets, flag, &Target::name);
      if (found != std::end(kTargets)) target = found;
    }
  }
  if (target == nullptr || words.empty()) {
    std::cerr << "run the fuzzer as ./dev fuzz\n";
    return 2;
  }
  std::atexit([] { std::cerr << "stat::accepted: " << accepted << " of " << runs << "\n"; });
  return LLVMFuzzerRunDriver(&argc, &argv, Run);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  std::string input(data, size);
  Mutator mutator(words, seed);
  target->change(mutator, input);
  return input.copy(data, most);
}

}  // namespace shardwright::fuzz

int main(int argc, char** argv) { return shardwright::fuzz::Main(argc, argv); }
