#pragma once

#include <memory>
#include <string>

#include "service/api.h"

namespace shardwright {

// Sends calls to the server at HOST:PORT. Bad input and internal errors keep their codes; every
// other failure is UNAVAILABLE, and names the address.
// `cancelled` ends a Solve call early; it is called from any thread.
std::unique_ptr<Api> ConnectTo(const std::string& address, std::function<bool()> cancelled);

}  // namespace shardwright
