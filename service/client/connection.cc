#include "service/client/connection.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "service/api/address.h"
#include "service/api/credentials.h"
#include "service/flags/flag_values.h"

namespace shardwright {
namespace {

using Clock = std::chrono::system_clock;

constexpr double kLongestSeconds = 1e7;
constexpr double kFirstBackoffSeconds = 0.25;
constexpr double kLongestBackoffSeconds = 8;
constexpr int kKeepaliveMs = 60'000;
constexpr int kConnectMs = 5'000;
constexpr absl::Duration kPollPeriod = absl::Milliseconds(20);
constexpr char kUnreachable[] = " could not be reached ";

// A new round_robin channel gives its first call to the address that connects first, which is
// always the nearest. So a call starts at a random address, and its retries take the addresses in
// turn, on a channel that has connected to them during the pause.
constexpr char kAtRandom[] =
    R"({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]})";
constexpr char kInTurn[] = R"({"loadBalancingConfig": [{"round_robin": {}}]})";

bool IsReady(const std::shared_ptr<grpc::Channel>& channel) {
  return channel && channel->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY;
}

Clock::time_point After(double seconds) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(
                            std::chrono::duration<double>(std::min(seconds, kLongestSeconds)));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials(const Arguments& given) {
  grpc::SslCredentialsOptions options;
  if (given.tls_ca) {
    SW_ASSIGN_OR_RETURN(options.pem_root_certs, ReadCertificates("--tls-ca", *given.tls_ca));
  }
  if (given.tls_cert.has_value() != given.tls_key.has_value()) {
    return BadInput("give --tls-cert and --tls-key together");
  }
  if (given.tls_cert) {
    SW_ASSIGN_OR_RETURN(const KeyCertPair pair, ReadKeyCertPair(*given.tls_cert, *given.tls_key));
    options.pem_cert_chain = pair.certificates;
    options.pem_private_key = pair.key;
  }
  return grpc::SslCredentials(options);
}

// How long a busy server asks its caller to wait.
std::optional<double> PushbackSeconds(const grpc::Status& status,
                                      const grpc::ClientContext& context) {
  if (status.error_code() != grpc::RESOURCE_EXHAUSTED) return std::nullopt;
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto found = trailers.find("grpc-retry-pushback-ms");
  uint32_t milliseconds = 0;
  if (found == trailers.end() ||
      !absl::SimpleAtoi(std::string_view(found->second.data(), found->second.size()),
                        &milliseconds)) {
    return std::nullopt;
  }
  return std::max(milliseconds, 1U) / 1000.0;
}

// A server that stops in the middle of a call cancels it.
bool IsLost(const grpc::Status& status) {
  return status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::CANCELLED;
}

// Python tells the kinds of failure apart by the words after the address.
absl::Status ServerFailure(const std::string& address, std::string_view what) {
  return absl::UnavailableError(absl::StrCat("the server at ", Printable(address), what));
}

// Until `attempt` returns, Ctrl-C cancels it. A signal's handler may not do that itself.
grpc::Status Interruptibly(Connection::Attempt attempt,
                           const std::shared_ptr<grpc::Channel>& channel,
                           grpc::ClientContext& context) {
  absl::Notification done;
  const std::jthread watcher([&] {
    while (!done.WaitForNotificationWithTimeout(kPollPeriod)) {
      if (Interrupted()) context.TryCancel();
    }
  });
  const absl::Cleanup notify = [&] { done.Notify(); };
  return attempt(channel, context);
}

}  // namespace

bool SaysUnreachable(std::string_view message) { return absl::StrContains(message, kUnreachable); }

absl::StatusOr<Connection> Connection::From(const Arguments& arguments) {
  Connection connection;
  connection.server_name_ = arguments.tls_server_name;
  const bool tls = arguments.tls || arguments.tls_ca || arguments.tls_cert || arguments.tls_key ||
                   arguments.tls_server_name;
  for (const std::string_view each : absl::StrSplit(arguments.server.value_or(""), ',')) {
    const std::string& address =
        connection.addresses_.emplace_back(absl::StripAsciiWhitespace(each));
    SW_RETURN_IF_ERROR(CheckAddress("--server", address));
    if (arguments.token_file && !tls && !IsLoopback(address) && !arguments.allow_plaintext_token) {
      return BadInput("the token would travel to ", Quote(address),
                      " in the clear; give --tls, or else --allow-plaintext-token");
    }
  }
  SW_ASSIGN_OR_RETURN(connection.credentials_,
                      tls ? TlsCredentials(arguments) : grpc::InsecureChannelCredentials());
  if (arguments.token_file) {
    SW_ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokens(*arguments.token_file));
    connection.token_ = tokens[0];
  }
  if (arguments.timeout) {
    SW_ASSIGN_OR_RETURN(connection.timeout_seconds_, Number("--timeout", *arguments.timeout));
    if (connection.timeout_seconds_ == 0) return BadInput("--timeout is 0; give a positive number");
  }
  if (arguments.retries) {
    SW_ASSIGN_OR_RETURN(connection.retries_, Whole("--retries", arguments.retries, 0));
  }
  return connection;
}

// A new channel looks the name up again, and does not wait out an old one's backoff.
std::shared_ptr<grpc::Channel> Connection::Dial(const std::string& address,
                                                const char* service_config) const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(std::numeric_limits<int>::max());  // The server has the limit.
  arguments.SetServiceConfigJSON(service_config);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectMs);
  if (IsLoopback(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (server_name_) arguments.SetSslTargetNameOverride(*server_name_);
  return grpc::CreateCustomChannel("dns:///" + address, credentials_, arguments);
}

// gRPC's retryPolicy cannot take this loop's place. It stops at five attempts, though a busy server
// is asked until the timeout. It never retries once a response has begun, and so would lose the
// search of a replica that dies. It cannot tell a busy server from a message that is too large,
// both being RESOURCE_EXHAUSTED. And it works within one name, whereas --server lists several.
absl::Status Connection::Call(double search_seconds, Attempt attempt) const {
  const double timeout =
      timeout_seconds_.value_or(kCallPatienceSeconds + std::max(search_seconds, 0.0));
  const Clock::time_point deadline = After(timeout);
  absl::BitGen random;
  const size_t first = absl::Uniform<size_t>(random, 0, addresses_.size());
  std::vector<std::shared_ptr<grpc::Channel>> in_turn(addresses_.size());
  for (int64_t losses = 0;;) {
    absl::Status failure;
    std::vector<std::string> lost;
    std::optional<double> pause;
    for (size_t i = 0; i < addresses_.size(); ++i) {
      const size_t index = (first + i) % addresses_.size();
      const std::string& address = addresses_[index];
      grpc::ClientContext context;
      context.set_deadline(deadline);
      if (token_) context.AddMetadata("authorization", "Bearer " + *token_);
      const grpc::Status status = Interruptibly(
          attempt, IsReady(in_turn[index]) ? in_turn[index] : Dial(address, kAtRandom), context);
      if (status.ok()) return absl::OkStatus();
      if (Interrupted()) return ServerFailure(address, " had not answered at the interrupt");
      if (const std::optional<double> pushback = PushbackSeconds(status, context)) {
        failure = ServerFailure(address, " is busy: " + Details(status));
        pause = std::min(*pushback, pause.value_or(*pushback));
      } else if (IsLost(status)) {
        lost.push_back(absl::StrCat(i > 0 ? Printable(address) + ": " : "", Details(status)));
      } else {
        return Refusal(status, address, timeout);
      }
    }
    if (!pause) {
      pause = std::min(kFirstBackoffSeconds * std::exp2(losses++), kLongestBackoffSeconds) / 2;
      failure = ServerFailure(addresses_[first], absl::StrCat(kUnreachable, "(attempts: ", losses,
                                                              "): ", absl::StrJoin(lost, "; ")));
    }
    const Clock::time_point again = After(*pause * absl::Uniform(random, 1.0, 2.0));
    if (retries_ == 0 || losses > retries_ || again >= deadline) return failure;
    for (size_t i = 0; i < addresses_.size(); ++i) {
      if (IsReady(in_turn[i])) continue;
      in_turn[i] = Dial(addresses_[i], kInTurn);
      in_turn[i]->GetState(/*try_to_connect=*/true);
    }
    while (Clock::now() < again && !Interrupted()) absl::SleepFor(kPollPeriod);
    if (Interrupted()) return failure;
  }
}

// A proxy's refusal may repeat the header that holds the token.
std::string Connection::Details(const grpc::Status& status) const {
  const std::string message = status.error_message();
  return Printable(token_ ? absl::StrReplaceAll(message, {{*token_, "[token]"}}) : message);
}

absl::Status Connection::Refusal(const grpc::Status& status, const std::string& address,
                                 double timeout) const {
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (code == absl::StatusCode::kInvalidArgument || code == absl::StatusCode::kInternal) {
    return {code, Details(status)};
  }
  return ServerFailure(address,
                       code == absl::StatusCode::kDeadlineExceeded
                           ? absl::StrCat(" gave no answer in ", timeout, " s")
                           : absl::StrCat(" refused the call (", absl::StatusCodeToString(code),
                                          "): ", Details(status)));
}

}  // namespace shardwright
