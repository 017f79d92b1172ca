#pragma once

#include <memory>
#include <string>

#include "service/api/api.h"
#include "service/client/connection.h"

namespace shardwright {

// Sends calls to a server. A search that is cancelled returns the best that the server had sent.
std::unique_ptr<Api> RemoteApiOver(Connection connection);

// The digest of the server's binary, or nothing if the server does not give it.
absl::StatusOr<std::string> ProgramOfServer(const Connection& connection);

}  // namespace shardwright
