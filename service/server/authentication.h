// The server's certificate and tokens, which follow their files.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "service/server/server.h"

namespace shardwright {

class Authenticator {
 public:
  explicit Authenticator(ServerOptions::Secrets files);

  absl::Status Load();  // Before all else.
  std::shared_ptr<grpc::ServerCredentials> Credentials() const;

  // Given the value of the header "authorization". Thread-safe.
  bool Admits(std::string_view authorization) const;

  // Reads the files again, from one thread. Where one cannot be used, what it last held stays in
  // force, and the log says so once. But tokens may have been revoked, so they last only one more
  // turn.
  void Refresh();

 private:
  absl::Status LoadTokens();
  absl::Status LoadKeyCertPair();
  absl::Status LoadAuthorities();

  const ServerOptions::Secrets files_;
  const std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> provider_;
  std::string certificates_, authorities_, last_failure_;
  int token_failures_ = 0;  // In a row.
  mutable std::mutex mutex_;
  // Digests, so that the time of a comparison says nothing of a token.
  absl::flat_hash_set<std::string> tokens_;
};

}  // namespace shardwright
