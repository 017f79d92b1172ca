// How the command line, and through it Python, reaches a server: credentials, replicas and retries.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "service/flags/arguments.h"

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

  static absl::StatusOr<Connection> From(const Arguments& arguments);

  // Repeats `attempt` while that may help. Bad input and internal errors keep their codes; every
  // other failure is UNAVAILABLE, and names the address. Interrupted() ends it early.
  absl::Status Call(double search_seconds, Attempt attempt) const;

  // The server's message, without the token.
  std::string Details(const grpc::Status& status) const;

 private:
  std::shared_ptr<grpc::Channel> Dial(const std::string& address, const char* service_config) const;
  absl::Status Refusal(const grpc::Status& status, const std::string& address,
                       double timeout) const;

  std::vector<std::string> addresses_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::optional<std::string> server_name_, token_;
  std::optional<double> timeout_seconds_;
  int64_t retries_ = 4;
};

}  // namespace shardwright
