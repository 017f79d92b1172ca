#include "service/server/raw_service.h"

#include <grpcpp/impl/server_callback_handlers.h>

#include <vector>

namespace shardwright {

void RawService::Add(std::string path,
                     std::function<RawReactor*(grpc::CallbackServerContext*)> start) {
  using grpc::internal::RpcServiceMethod;
  const int index = static_cast<int>(paths_.size());
  paths_.push_back(std::move(path));
  AddMethod(new RpcServiceMethod(paths_.back().c_str(), RpcServiceMethod::BIDI_STREAMING, nullptr));
  MarkMethodRawCallback(index,
                        new grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>(
                            std::move(start)));
}

std::string BytesOf(const grpc::ByteBuffer& buffer) {
  std::string bytes;
  bytes.reserve(buffer.Length());
  if (std::vector<grpc::Slice> slices; buffer.Dump(&slices).ok()) {
    for (const grpc::Slice& slice : slices) {
      bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
  }
  return bytes;
}

}  // namespace shardwright
