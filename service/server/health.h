// The calls that need no token: health checks and reflection. gRPC's own handlers for them read any
// number of messages of the largest size at once, so these read one at a time.
#pragma once

#include <google/protobuf/descriptor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "foreign/grpc/health.pb.h"
#include "foreign/grpc/reflection.pb.h"
#include "service/server/core/admission.h"
#include "service/server/raw_service.h"

namespace shardwright {

inline constexpr int kLargestHealthRequestBytes = 4096;

grpc::reflection::v1::ServerReflectionResponse Reflect(
    const grpc::reflection::v1::ServerReflectionRequest& request,
    const std::vector<const google::protobuf::ServiceDescriptor*>& services);

// Of one port. It must outlive that port's calls. Thread-safe.
class HealthAndReflection {
 public:
  // `planner` is the service whose health is asked for. Reflection lists it only if it is `served`.
  HealthAndReflection(const google::protobuf::ServiceDescriptor& planner, bool served,
                      int64_t most_callers);

  void AddTo(RawService& service);

  // From now on the server is alive, but not ready.
  void SetNotServing();

 private:
  class Reactor;

  grpc::health::v1::HealthCheckResponse::ServingStatus StatusOf(std::string_view name) const;

  const std::string_view planner_;
  const int64_t most_watchers_;
  std::vector<const google::protobuf::ServiceDescriptor*> services_;
  std::atomic<bool> ready_ = true;
  std::atomic<int> reflections_ = 0;  // Open streams.
  std::mutex mutex_;
  std::set<std::shared_ptr<Reactor>> watchers_;
  AdmissionQueue admission_;
};

}  // namespace shardwright
