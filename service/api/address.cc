#include "service/api/address.h"

#include <arpa/inet.h>

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

}  // namespace

absl::Status CheckAddress(std::string_view flag, const std::string& address) {
  const std::string_view host = HostOf(address);
  int port = 0;
  const bool is_url = absl::StrContains(host, '/');
  if (!host.empty() && host != address && !is_url &&
      absl::SimpleAtoi(address.substr(host.size() + 1), &port) && std::in_range<uint16_t>(port)) {
    return absl::OkStatus();
  }
  return BadInput(flag, " is ", Quote(address), "; write HOST:PORT, such as 127.0.0.1:50051");
}

bool IsLoopback(std::string_view host_and_port) {
  const std::string host(HostOf(host_and_port));
  in_addr number = {};
  return absl::EqualsIgnoreCase(host, "localhost") || host == "[::1]" ||
         (host.starts_with("127.") && inet_pton(AF_INET, host.c_str(), &number) == 1);
}

}  // namespace shardwright
