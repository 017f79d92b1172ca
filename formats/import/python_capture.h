// Has a Python build a config's model with transformers, and capture it. The other side is
// python/shardwright/_capture/config_process.py.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

struct CaptureRequest {
  std::string config;  // Its text, in UTF-8.
  // Where the model's own code is: an absolute folder, or a repository of the hub at a commit.
  std::string origin, commit;
  v1::JobOptions options;
  bool assume_sizes = false;
  std::optional<v1::Capture> call;  // A plan's, to be repeated.
};

// The graph, as JSON. UNIMPLEMENTED if what is installed cannot build the model; the message then
// says what to install. The Python is SHARDWRIGHT_PYTHON or else python3, and dies with the caller.
absl::StatusOr<std::string> CaptureInPython(const CaptureRequest& request);

}  // namespace shardwright
