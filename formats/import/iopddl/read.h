// The JSON format of the IOPDDL contest, which docs/solve.md describes.
#pragma once

#include "base/text.h"
#include "formats/io/byte_stream.h"
#include "strategy/solver/integer_problem.h"

namespace shardwright {

// Plain or gzipped. The text is never held whole, and equal lists are kept once. The result is
// valid; keys that were ignored are added to `warnings`.
absl::StatusOr<solver::IntegerProblem> ReadIopddl(ByteStream bytes, Warnings& warnings);

}  // namespace shardwright
