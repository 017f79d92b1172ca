#include "service/server/health.h"

#include <cstdint>
#include <optional>
#include <utility>

namespace shardwright {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using grpc::reflection::v1::ServerReflectionRequest;

// Well within the second that a probe of Kubernetes waits.
constexpr std::chrono::milliseconds kPatience(250);
// Each may hold an answer that its caller does not take.
constexpr int kMostReflections = 64;

enum class Method : uint8_t { kCheck, kWatch, kReflect };

}  // namespace

class HealthAndReflection::Reactor final : public RawReactor,
                                           public RequestReader,
                                           public std::enable_shared_from_this<Reactor> {
 public:
  Reactor(HealthAndReflection& owner, Method method) : owner_(owner), method_(method) {}

  void Start() {
    self_ = shared_from_this();
    if (method_ == Method::kReflect && ++owner_.reflections_ > kMostReflections) {
      End({grpc::StatusCode::RESOURCE_EXHAUSTED, "too many reflection streams are open"});
      return;
    }
    owner_.admission_.Enter(shared_from_this());
  }

  // Tells a watcher, if the status has changed.
  void Update() {
    std::unique_lock lock(mutex_);
    const auto before = status_.status();
    status_.set_status(owner_.StatusOf(asked_.service()));
    if (status_.status() != before) unsent_ = status_.SerializeAsString();
    Advance(lock);
  }

  void OnTurn() override {
    std::unique_lock lock(mutex_);
    if (end_) return;  // OnDone() gives the turn up.
    ++starting_;
    lock.unlock();
    StartRead(&request_);
    lock.lock();
    --starting_;
    Advance(lock);
  }

  void OnTooSlow() override {
    End({grpc::StatusCode::UNAVAILABLE, "others wait, and this call's message has not come"});
  }

  void OnReadDone(bool ok) override {
    const bool small = request_.Length() <= kLargestHealthRequestBytes;
    const std::string bytes = small ? BytesOf(request_) : "";
    request_.Clear();
    owner_.admission_.Exit(*this);
    if (!small) {
      End({grpc::StatusCode::RESOURCE_EXHAUSTED, "the message is over 4 KiB"});
    } else if (!ok && method_ == Method::kReflect) {
      End(grpc::Status::OK);
    } else if (!ok || !Answer(bytes)) {
      End({grpc::StatusCode::INVALID_ARGUMENT, "the message is missing or damaged"});
    }
  }

  void OnWriteDone(bool ok) override {
    std::unique_lock lock(mutex_);
    writing_ = false;
    if (!ok && !end_) end_ = grpc::Status::CANCELLED;
    if (end_ || method_ != Method::kReflect) {
      Advance(lock);
      return;
    }
    lock.unlock();
    owner_.admission_.Enter(shared_from_this());
  }

  void OnCancel() override { End(grpc::Status::CANCELLED); }

  void OnDone() override {
    const std::shared_ptr<Reactor> self = std::move(self_);
    owner_.admission_.Exit(*this);
    if (method_ == Method::kReflect) --owner_.reflections_;
    if (method_ != Method::kWatch) return;
    const std::scoped_lock lock(owner_.mutex_);
    owner_.watchers_.erase(self);
  }

 private:
  // False if the bytes are no request.
  bool Answer(const std::string& bytes) {
    if (method_ == Method::kReflect) {
      ServerReflectionRequest request;
      if (!request.ParseFromString(bytes)) return false;
      Send(Reflect(request, owner_.services_), std::nullopt);
      return true;
    }
    if (!asked_.ParseFromString(bytes)) return false;
    if (method_ == Method::kWatch) {
      Watch();
      return true;
    }
    HealthCheckResponse response;
    response.set_status(owner_.StatusOf(asked_.service()));
    if (response.status() == HealthCheckResponse::SERVICE_UNKNOWN) {
      End({grpc::StatusCode::NOT_FOUND, "there is no such service"});
    } else {
      Send(response, grpc::Status::OK);
    }
    return true;
  }

  void Watch() {
    std::unique_lock lock(owner_.mutex_);
    const bool room = std::ssize(owner_.watchers_) < owner_.most_watchers_;
    if (room) owner_.watchers_.insert(shared_from_this());
    lock.unlock();
    if (!room) End({grpc::StatusCode::RESOURCE_EXHAUSTED, "too many watch this server's health"});
    Update();
  }

  void Send(const google::protobuf::Message& response, std::optional<grpc::Status> end) {
    std::unique_lock lock(mutex_);
    if (end_) return;
    unsent_ = response.SerializeAsString();
    end_ = std::move(end);
    Advance(lock);
  }

  void End(grpc::Status status) {
    std::unique_lock lock(mutex_);
    if (!end_) end_ = std::move(status);
    Advance(lock);
  }

  // Starts the next write or the end, if gRPC can take one. Releases the lock if it does.
  void Advance(std::unique_lock<std::mutex>& lock) {
    if (writing_ || starting_ > 0 || finished_ || !(unsent_ || end_)) return;
    const std::optional<std::string> bytes = std::exchange(unsent_, std::nullopt);
    const std::optional<grpc::Status> end = end_;
    (end ? finished_ : writing_) = true;
    lock.unlock();
    if (end && !(bytes && end->ok())) {
      Finish(*end);
      return;
    }
    const grpc::Slice slice(bytes.value_or(""));
    response_ = grpc::ByteBuffer(&slice, 1);
    if (end) {
      StartWriteAndFinish(&response_, {}, *end);
    } else {
      StartWrite(&response_);
    }
  }

  HealthAndReflection& owner_;
  const Method method_;
  std::shared_ptr<Reactor> self_;
  grpc::ByteBuffer request_, response_;
  HealthCheckRequest asked_;

  std::mutex mutex_;
  HealthCheckResponse status_;  // That a watcher was last told.
  std::optional<std::string> unsent_;
  std::optional<grpc::Status> end_;
  int starting_ = 0;
  bool writing_ = false, finished_ = false;
};

HealthAndReflection::HealthAndReflection(const google::protobuf::ServiceDescriptor& planner,
                                         bool served, int64_t most_callers)
    : planner_(planner.full_name()),
      most_watchers_(most_callers),
      services_{HealthCheckRequest::descriptor()->file()->service(0),
                ServerReflectionRequest::descriptor()->file()->service(0)},
      admission_(1, kPatience, AdmissionQueue::NewestFirst{most_callers}) {
  if (served) services_.push_back(&planner);
}

void HealthAndReflection::AddTo(RawService& service) {
  for (const auto& [path, method] :
       {std::pair("/grpc.health.v1.Health/Check", Method::kCheck),
        std::pair("/grpc.health.v1.Health/Watch", Method::kWatch),
        std::pair("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Method::kReflect),
        std::pair("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                  Method::kReflect)}) {
    service.Add(path, [this, method](grpc::CallbackServerContext*) {
      const auto reactor = std::make_shared<Reactor>(*this, method);
      reactor->Start();
      return reactor.get();
    });
  }
}

void HealthAndReflection::SetNotServing() {
  ready_ = false;
  std::unique_lock lock(mutex_);
  const std::set<std::shared_ptr<Reactor>> watchers = watchers_;
  lock.unlock();
  for (const auto& watcher : watchers) watcher->Update();
}

HealthCheckResponse::ServingStatus HealthAndReflection::StatusOf(std::string_view name) const {
  if (name == "liveness") return HealthCheckResponse::SERVING;
  if (!name.empty() && name != planner_) return HealthCheckResponse::SERVICE_UNKNOWN;
  return ready_ ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
}

}  // namespace shardwright
