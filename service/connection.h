// How the command line reaches a server: its credentials, its replicas, and its retries.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "service/arguments.h"

namespace grpc {
class Channel;
class ChannelCredentials;
class ClientContext;
class Status;
}  // namespace grpc

namespace shardwright {

// A call's default timeout beyond its searches: for waiting, sending, preparing and writing out the
// largest graph.
inline constexpr double kCallPatienceSeconds = 300;

// Whether a call failed, by its message, because no server was there rather than by a refusal.
bool SaysUnreachable(std::string_view message);

class Connection {
 public:
  using Attempt =
      absl::FunctionRef<grpc::Status(const std::shared_ptr<grpc::Channel>&, grpc::ClientContext&)>;

  // `cancelled` ends a call early; it is called from any thread.
  static absl::StatusOr<Connection> From(const Arguments& arguments,
                                         std::function<bool()> cancelled);

  // Repeats `attempt` while that may help. Bad input and internal errors keep their codes; every
  // other failure is UNAVAILABLE, and names the address.
  absl::Status Call(double search_seconds, Attempt attempt) const;

  bool cancelled() const { return cancelled_(); }

 private:
  std::shared_ptr<grpc::Channel> Dial(const std::string& address, const char* service_config) const;

  std::vector<std::string> addresses_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::optional<std::string> server_name_, token_;
  std::optional<double> timeout_seconds_;
  int64_t retries_ = 4;
  std::function<bool()> cancelled_;
};

}  // namespace shardwright
