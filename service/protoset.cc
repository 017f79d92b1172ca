#include "service/protoset.h"

#include <google/protobuf/descriptor.pb.h>

#include <algorithm>

#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {
namespace {

namespace pb = google::protobuf;

void Add(const pb::FileDescriptor& file, pb::FileDescriptorSet& set) {
  if (std::ranges::count(set.file(), file.name(), &pb::FileDescriptorProto::name) > 0) return;
  for (int i = 0; i < file.dependency_count(); ++i) Add(*file.dependency(i), set);
  file.CopyTo(set.add_file());
}

}  // namespace

std::string Protoset() {
  pb::FileDescriptorSet set;
  Add(*v1::PlanRequest::descriptor()->file(), set);
  return set.SerializeAsString();
}

}  // namespace shardwright
