// Serves every method as a stream of bytes, which is the same on the wire. A request is then not
// read until its handler asks for it.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <deque>
#include <functional>
#include <string>

namespace shardwright {

using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

class RawService final : public grpc::Service {
 public:
  // What `start` returns must delete itself once the call is done.
  void Add(std::string path, std::function<RawReactor*(grpc::CallbackServerContext*)> start);

 private:
  std::deque<std::string> paths_;
};

std::string BytesOf(const grpc::ByteBuffer& buffer);

}  // namespace shardwright
