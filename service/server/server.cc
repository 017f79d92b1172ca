#include "service/server/server.h"

#include <grpc/grpc.h>
#include <grpcpp/grpcpp.h>

#include <future>

#include "base/status.h"
#include "base/text.h"
#include "formats/io/digest.h"
#include "service/server/health.h"
#include "service/server/rpc.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {
namespace {

// Calls that were sent before the GOAWAY are still taken.
constexpr std::chrono::milliseconds kArrivalGrace(250);
constexpr std::chrono::seconds kDrainGrace(20);
constexpr std::chrono::seconds kLastBytesGrace(1);
constexpr int kConnectionAgeMs = 300'000;  // Clients then look for new replicas.
constexpr int kKeepaliveMs = 60'000;
constexpr int kLeastPingIntervalMs = 30'000;
constexpr int kHandshakeMs = 20'000;

const google::protobuf::ServiceDescriptor& Planner() {
  return *v1::PlanRequest::descriptor()->file()->service(0);
}

absl::Status CannotListen(const std::string& address) {
  return BadInput("cannot listen on ", Quote(address),
                  ": the port is taken, or the host is not this machine");
}

void SetPort(std::string& address, int port) {
  address = absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
}

struct Port {
  // Without `state`, it answers only health checks and reflection.
  Port(const Capacity& capacity, ServerState* state)
      : health(Planner(), state != nullptr, capacity.callers),
        message_bytes(state != nullptr ? capacity.message_bytes : kLargestHealthRequestBytes) {
    health.AddTo(service);
    for (int i = 0; state != nullptr && i < Planner().method_count(); ++i) {
      const auto* method = Planner().method(i);
      service.Add(absl::StrCat("/", Planner().full_name(), "/", method->name()),
                  [state, method](grpc::CallbackServerContext* context) {
                    return StartCall(*state, *method, context);
                  });
    }
  }

  HealthAndReflection health;
  int64_t message_bytes;
  RawService service;
  std::unique_ptr<grpc::Server> server;
};

absl::Status Listen(std::string& address, std::shared_ptr<grpc::ServerCredentials> credentials,
                    const Capacity& capacity, Port& port) {
  grpc::ServerBuilder builder;
  // By default a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, kConnectionAgeMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kLeastPingIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMs);
  // Either would let a request that is not yet admitted take megabytes.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // For its own buffers. Past this, gRPC starts to drop calls.
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.Resize(4 * capacity.held_bytes));
  builder.SetMaxReceiveMessageSize(static_cast<int>(port.message_bytes));
  builder.RegisterService(&port.service);
  int number = 0;
  builder.AddListeningPort(address, std::move(credentials), &number);
  port.server = builder.BuildAndStart();
  if (!port.server) return CannotListen(address);
  SetPort(address, number);
  return absl::OkStatus();
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(ServerOptions options) : options_(std::move(options)) {}
  GrpcServer(const GrpcServer&) = delete;
  GrpcServer& operator=(const GrpcServer&) = delete;

  ~GrpcServer() override {
    SetNotServing();
    if (!ports_.empty() && ports_.front().server) Drain(*ports_.front().server);
    for (const Port& port : ports_) {
      if (port.server) port.server->Shutdown(std::chrono::system_clock::now() + kLastBytesGrace);
    }
    ports_.clear();
    admission_.Finish();
  }

  absl::Status Open() {
    SW_RETURN_IF_ERROR(authenticator_.Load());
    SW_ASSIGN_OR_RETURN(state_.program, ProgramDigest());
    Worker::Prepare();
    if (auto& address = options_.metrics_address) {
      const absl::StatusOr<int> port = metrics_.Listen(*address);
      if (!port.ok()) return CannotListen(*address);
      SetPort(*address, *port);
    }
    const Capacity& capacity = options_.capacity;
    SW_RETURN_IF_ERROR(Listen(options_.address, authenticator_.Credentials(), capacity,
                              ports_.emplace_back(capacity, &state_)));
    if (!options_.health_address) return absl::OkStatus();
    return Listen(*options_.health_address, grpc::InsecureServerCredentials(), capacity,
                  ports_.emplace_back(capacity, nullptr));
  }

  const ServerOptions& options() const override { return options_; }
  void Refresh() override { authenticator_.Refresh(); }

  void SetNotServing() override {
    for (Port& port : ports_) port.health.SetNotServing();
  }

 private:
  // Shutdown() stops listening and sends GOAWAY at once, so that clients take their next calls to
  // other replicas. It then waits for every call, even that of a watcher of our health, who never
  // leaves.
  void Drain(grpc::Server& server) {
    const std::future<void> shutdown = std::async(std::launch::async, [&] { server.Shutdown(); });
    shutdown.wait_for(kArrivalGrace);
    dispatcher_.Drain();
    const auto end = std::chrono::steady_clock::now() + kDrainGrace;
    while (state_.callers > 0 && std::chrono::steady_clock::now() < end) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    shutdown.wait_for(kLastBytesGrace);
    state_.closed = true;
    grpc_server_cancel_all_calls(server.c_server());
  }

  ServerOptions options_;
  Authenticator authenticator_{options_.secrets};
  Dispatcher dispatcher_{options_.capacity};
  Metrics metrics_{dispatcher_};
  AdmissionQueue admission_{options_.capacity.readers};
  ServerState state_{authenticator_, {},         options_.capacity.callers,
                     dispatcher_,    admission_, metrics_};
  std::deque<Port> ports_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  auto server = std::make_unique<GrpcServer>(options);
  SW_RETURN_IF_ERROR(server->Open());
  return server;
}

}  // namespace shardwright
