#include "service/api/protoset.h"

#include <algorithm>

namespace shardwright {
namespace {

namespace pb = google::protobuf;

void Add(const pb::FileDescriptor& file, pb::FileDescriptorSet& set) {
  if (std::ranges::count(set.file(), file.name(), &pb::FileDescriptorProto::name) > 0) return;
  for (int i = 0; i < file.dependency_count(); ++i) Add(*file.dependency(i), set);
  file.CopyTo(set.add_file());
}

}  // namespace

pb::FileDescriptorSet Protoset(const pb::FileDescriptor& file) {
  pb::FileDescriptorSet set;
  Add(file, set);
  return set;
}

}  // namespace shardwright
