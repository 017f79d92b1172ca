// One call of the planner, from its headers to its line in the log.
#pragma once

#include <atomic>
#include <string>

#include "service/server/authentication.h"
#include "service/server/core/admission.h"
#include "service/server/core/dispatcher.h"
#include "service/server/metrics.h"
#include "service/server/raw_service.h"

namespace google::protobuf {
class MethodDescriptor;
}

namespace shardwright {

// What all calls share. It must outlive them.
struct ServerState {
  const Authenticator& authenticator;
  std::string program;  // Its digest.
  int64_t most_callers;
  Dispatcher& dispatcher;
  AdmissionQueue& admission;
  Metrics& metrics;
  std::atomic<int64_t> callers = 0;
  std::atomic<bool> closed = false;  // The server itself is cancelling the calls that are left.
};

// The request is not read until its token has been checked and there is room for it.
RawReactor* StartCall(ServerState& state, const google::protobuf::MethodDescriptor& method,
                      grpc::CallbackServerContext* context);

}  // namespace shardwright
