#pragma once

#include "formats/io/byte_stream.h"
#include "strategy/solver/integer_problem.h"

namespace shardwright {

// The problem as IOPDDL text, made as it is read. The problem must outlive the stream.
ByteStream WriteIopddl(const solver::IntegerProblem& problem);

}  // namespace shardwright
