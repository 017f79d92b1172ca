// Addresses of the form HOST:PORT.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace shardwright {

absl::Status CheckAddress(std::string_view flag, const std::string& address);

// By its spelling alone: "localhost", or such an address in digits.
bool IsLoopback(std::string_view host_and_port);

}  // namespace shardwright
