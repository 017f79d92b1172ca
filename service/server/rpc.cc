#include "service/server/rpc.h"

#include <glog/logging.h>
#include <grpc/grpc.h>
#include <grpcpp/server_context.h>

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "base/status.h"
#include "formats/io/digest.h"
#include "service/server/core/wire.h"
#include "shardwright/v1/planner_service.pb.h"

// gRPC hides a call's grpc-encoding header, and exports this without installing its declaration.
grpc_compression_algorithm grpc_call_test_only_get_compression_algorithm(grpc_call* call);

namespace shardwright {
namespace {

using Clock = Dispatcher::Clock;
using google::protobuf::MethodDescriptor;

constexpr size_t kLargeRequestBytes = 256 << 10;
constexpr size_t kLongestId = 64;
constexpr std::chrono::hours kLongestDeadline(24 * 365);
constexpr char kIdHeader[] = "x-request-id";

std::string_view Header(const grpc::CallbackServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// The caller's own, if it is plain enough for a log.
std::string RequestId(std::string_view given) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  if (!given.empty() && given.size() <= kLongestId && std::ranges::all_of(given, plain)) {
    return std::string(given);
  }
  thread_local absl::InsecureBitGen random;
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
}

// The bytes as a field within a field, innermost number first. They are not copied.
grpc::ByteBuffer Wrapped(const Bytes& bytes, const std::vector<int>& numbers) {
  std::string prefix;
  for (const int number : numbers) {
    prefix.insert(0, FieldPrefix(number, prefix.size() + bytes->size()));
  }
  const std::array slices = {
      grpc::Slice(prefix),
      grpc::Slice(
          const_cast<char*>(bytes->data()), bytes->size(),
          [](void* owner) { delete static_cast<Bytes*>(owner); }, new Bytes(bytes))};
  return {slices.data(), slices.size()};
}

class CallReactor final : public RawReactor,
                          public CallObserver,
                          public RequestReader,
                          public std::enable_shared_from_this<CallReactor> {
 public:
  CallReactor(ServerState& state, const MethodDescriptor& method,
              grpc::CallbackServerContext* context)
      : state_(state),
        method_(method),
        context_(context),
        id_(RequestId(Header(*context, kIdHeader))),
        peer_(context->peer()) {
    const auto left = context->deadline() - std::chrono::system_clock::now();
    if (left < kLongestDeadline) deadline_ = arrival_ + left;
  }

  void Start() {
    self_ = shared_from_this();
    context_->AddInitialMetadata(kIdHeader, id_);
    const bool crowded = ++state_.callers > state_.most_callers;
    if (grpc_call_test_only_get_compression_algorithm(context_->c_call()) != GRPC_COMPRESS_NONE) {
      // gRPC has told the caller so already.
      OnEnd({.status = absl::UnimplementedError("compressed messages are refused")});
    } else if (!state_.authenticator.Admits(Header(*context_, "authorization"))) {
      OnEnd({.status = absl::UnauthenticatedError("the bearer token is missing or wrong")});
    } else if (crowded) {
      OnEnd(state_.dispatcher.Busy("it has too many callers"));
    } else {
      context_->AddInitialMetadata(kProgramHeader, state_.program);
      state_.admission.Enter(self_);
    }
  }

  void OnTurn() override {
    std::unique_lock lock(mutex_);
    if (outcome_) return;  // OnDone() gives the turn up.
    starting_ = true;
    lock.unlock();
    StartRead(&request_);
    lock.lock();
    starting_ = false;
    Advance(lock);
  }

  void OnTooSlow() override {
    if (!arrived_) OnEnd(state_.dispatcher.Busy("it cannot wait longer for this request's bytes"));
  }

  void OnReadDone(bool ok) override {
    arrived_ = true;
    if (!ok && grpc_call_failed_before_recv_message(context_->c_call()) != 0) {
      OnCancel();
    } else if (!ok) {
      withheld_ = true;
      OnEnd({.status = BadInput("the call has no request")});
    } else if (request_.Length() < kLargeRequestBytes) {
      Submit();
    } else {
      state_.admission.RunInBackground([self = shared_from_this()] { self->Submit(); });
    }
  }

  void OnUpdate(Frame kind, Bytes bytes) override {
    if (!method_.server_streaming()) return;
    std::unique_lock lock(mutex_);
    unsent_[static_cast<int>(kind)] = std::move(bytes);
    Advance(lock);
  }

  void OnEnd(Outcome outcome) override {
    std::unique_lock lock(mutex_);
    if (outcome_) return;
    outcome_ = std::move(outcome);
    Advance(lock);
  }

  void OnWriteDone(bool /*ok*/) override {
    std::unique_lock lock(mutex_);
    writing_ = false;
    Advance(lock);
  }

  void OnCancel() override { OnEnd({.status = Unfinished()}); }

  void OnDone() override {
    const std::shared_ptr<CallReactor> self = std::move(self_);
    state_.admission.Exit(*this);
    state_.dispatcher.Leave(*this);
    const std::scoped_lock lock(mutex_);
    const double seconds = std::chrono::duration<double>(Clock::now() - arrival_).count();
    const std::string code = absl::StatusCodeToString(CodeReceived());
    const std::string method(method_.name());
    // An error's message may quote the graph, so it is left out.
    LOG(INFO) << "id=" << id_ << " method=" << method << " peer=" << peer_ << " code=" << code
              << " source=" << outcome_->source << " seconds=" << seconds;
    state_.metrics.Count(method, code, outcome_->source, seconds);
    --state_.callers;
  }

 private:
  bool wraps_plan() const { return method_.input_type() == v1::StreamPlanRequest::descriptor(); }

  absl::Status Unfinished() const {
    if (state_.closed) return absl::UnavailableError("the server is stopping");
    // A client's own timer may run out a moment before ours.
    constexpr std::chrono::milliseconds kEarly(50);
    return Clock::now() + kEarly >= deadline_ ? absl::DeadlineExceededError("the deadline passed")
                                              : absl::CancelledError("the call was cancelled");
  }

  // By the caller, whom our own status does not reach once the call is cancelled. gRPC tells a
  // handler of an oversized request only by cancelling its call after a read that gave nothing.
  absl::StatusCode CodeReceived() const {
    const absl::Status& own = outcome_->status;
    if (!context_->IsCancelled()) return own.code();
    if (withheld_) return absl::StatusCode::kResourceExhausted;
    return own.ok() ? Unfinished().code() : own.code();
  }

  void Submit() {
    Dispatcher::Call call{.method = std::string(wraps_plan() ? "Plan" : method_.name()),
                          .arrival = arrival_,
                          .deadline = deadline_};
    call.request = BytesOf(request_);
    request_.Clear();
    if (wraps_plan() && !KeepField(v1::StreamPlanRequest::kRequestFieldNumber, call.request)) {
      OnEnd({.status = BadInput("the request is no StreamPlanRequest: it is damaged")});
      return;
    }
    // What Solve finds depends on how long it runs.
    if (method_.input_type() != v1::SolveRequest::descriptor()) {
      call.key = CallKey(wraps_plan() ? *v1::PlanRequest::descriptor() : *method_.input_type(),
                         call.request);
    }
    const std::shared_ptr<CallReactor> self = shared_from_this();
    if (!ended()) state_.dispatcher.Submit(std::move(call), self);
    if (ended()) state_.dispatcher.Leave(*this);  // OnDone() may have come first.
    state_.admission.Exit(*this);
  }

  bool ended() {
    const std::scoped_lock lock(mutex_);
    return outcome_.has_value();
  }

  grpc::ByteBuffer Response(Frame kind, const Bytes& bytes, bool last) const {
    using Update = v1::StreamPlanResponse;
    std::vector<int> numbers;
    if (last && kind == Frame::kBestPlan) numbers.push_back(v1::PlanResponse::kPlanFieldNumber);
    if (wraps_plan() && last) {
      numbers.push_back(Update::kResultFieldNumber);
    } else if (wraps_plan()) {
      numbers.push_back(kind == Frame::kBestPlan ? Update::kBestPlanFieldNumber
                                                 : Update::kProgressFieldNumber);
    }
    return Wrapped(bytes, numbers);
  }

  // Starts the next write or the end, if gRPC can take one. Releases the lock if it does.
  void Advance(std::unique_lock<std::mutex>& lock) {
    if (writing_ || starting_ || finished_) return;
    if (outcome_) {
      Conclude(lock);
      return;
    }
    for (int kind = 0; kind < kUpdateKinds; ++kind) {
      if (!unsent_[kind]) continue;
      response_ = Response(static_cast<Frame>(kind), std::exchange(unsent_[kind], {}), false);
      writing_ = true;
      lock.unlock();
      StartWrite(&response_);
      return;
    }
  }

  void Conclude(std::unique_lock<std::mutex>& lock) {
    finished_ = true;
    const Outcome outcome = *outcome_;
    lock.unlock();
    if (outcome.retry_after) {
      context_->AddTrailingMetadata("grpc-retry-pushback-ms",
                                    absl::StrCat(outcome.retry_after->count()));
    }
    if (outcome.status.ok()) {
      response_ = Response(outcome.kind, outcome.bytes, true);
      StartWriteAndFinish(&response_, {}, grpc::Status::OK);
    } else {
      Finish({static_cast<grpc::StatusCode>(outcome.status.code()),
              std::string(outcome.status.message())});
    }
  }

  ServerState& state_;
  const MethodDescriptor& method_;
  grpc::CallbackServerContext* context_;  // Valid until OnDone() returns.
  const std::string id_, peer_;
  const Clock::time_point arrival_ = Clock::now();
  Clock::time_point deadline_ = Clock::time_point::max();
  std::shared_ptr<CallReactor> self_;
  grpc::ByteBuffer request_, response_;
  std::atomic<bool> arrived_ = false;
  std::atomic<bool> withheld_ = false;  // The read gave no request, though the stream was sound.

  std::mutex mutex_;
  std::array<Bytes, kUpdateKinds> unsent_;
  std::optional<Outcome> outcome_;
  bool starting_ = false, writing_ = false, finished_ = false;
};

}  // namespace

RawReactor* StartCall(ServerState& state, const MethodDescriptor& method,
                      grpc::CallbackServerContext* context) {
  const auto reactor = std::make_shared<CallReactor>(state, method, context);
  reactor->Start();
  return reactor.get();
}

}  // namespace shardwright
