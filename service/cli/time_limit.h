// --time-limit for a command that searches in this process. It counts from the process's start.
#pragma once

#include <chrono>

#include "formats/io/byte_stream.h"
#include "service/flags/arguments.h"

namespace shardwright {

// The time while it is held does not count: that of fetching a model, or of capturing it.
void HoldTimeLimit(bool held);

// When `plan` or `solve` must be done; never, for a verb whose searches each have the limit.
std::chrono::steady_clock::time_point CommandDeadline(const Arguments& arguments);

// The same bytes, or an error soon after the limit or a signal.
ByteStream FailingIfLate(const Arguments& arguments, ByteStream stream);

// Reading and preparing cannot be cut short, and leave nothing to return. So this ends the process
// with an error if the limit is overrun before CatchInterrupts() has said that there is an answer.
void EndIfLateWithoutAnswer(const Arguments& arguments);

}  // namespace shardwright
