// IOPDDL: a problem reads alike however it is encoded and cut into blocks, and is then solved.
#include <algorithm>

#include "formats/export/iopddl/write.h"
#include "formats/import/iopddl/read.h"
#include "formats/text/summaries.h"
#include "service/handlers/local_api.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/targets.h"

namespace shardwright::fuzz {
namespace {

ByteStream InBlocks(std::string_view bytes, size_t size) {
  return [bytes, size]() mutable -> absl::StatusOr<std::string_view> {
    const std::string_view block = bytes.substr(0, size);
    bytes.remove_prefix(block.size());
    return block;
  };
}

// The problem as we would write it, or nothing if it is refused.
std::string Restated(ByteStream bytes) {
  Warnings warnings;
  const absl::StatusOr<solver::IntegerProblem> problem = ReadIopddl(std::move(bytes), warnings);
  if (!Accepted(problem)) return "";
  std::string text;
  ByteStream stream = WriteIopddl(*problem);
  for (std::string_view block; !(block = stream().value()).empty();) text += block;
  return text;
}

}  // namespace

bool RunProblem(std::string_view input) {
  const std::string clean = Restated(StreamOf(input));
  const size_t block = 3 + input.size() % 13;
  if (Restated(InBlocks(input, block)) != clean) Report("small blocks give another problem");
  if (clean.empty()) return false;
  if (Restated(StreamOf(clean)) != clean) Report("what was written gives another problem");
  const std::string zipped = Gzip(StreamOf(input)).value();
  if (Restated(InBlocks(zipped, block)) != clean) Report("gzip gives another problem");
  if (std::ranges::all_of(input, [](unsigned char c) { return c > 0 && c < 0x80; }) &&
      Restated(InBlocks(AsUtf16(input), block)) != clean) {
    Report("UTF-16 gives another problem");
  }
  const auto solution =
      LocalApi(BriefLimits()).Solve(StreamOf(input), {}, [](const v1::Solution& /*best*/) {});
  return Accepted(solution) && !Summarize(*solution).empty();
}

}  // namespace shardwright::fuzz
