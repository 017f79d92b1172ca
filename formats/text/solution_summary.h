// The answers of `solve` as text for people.
#pragma once

#include <string>

#include "shardwright/v1/solve.pb.h"

namespace shardwright {

// Its last line is the assignment, as the IOPDDL contest's evaluator reads it.
std::string Summarize(const v1::Solution& solution);

// One line, with no line break.
std::string DescribeProgress(const v1::Solution& solution);

}  // namespace shardwright
