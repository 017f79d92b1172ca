#pragma once

#include <unistd.h>

#include <iostream>
#include <string_view>

namespace shardwright {

// One line on a terminal, written over as the work goes on. Nothing anywhere else.
inline void ShowProgress(std::string_view text) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\x1b[K" << text << std::flush;
}

}  // namespace shardwright
