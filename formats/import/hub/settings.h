// What the environment says of the hub, read as huggingface_hub reads it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace shardwright::hub {

struct Settings {
  static Settings FromEnvironment();

  // Empty if there is none to send. No error holds it.
  absl::StatusOr<std::string> Token() const;
  // For messages: where the token is from, and the endpoint without any password.
  std::string TokenSource() const;
  std::string Host() const;

  std::string endpoint;
  std::filesystem::path cache, token_file;
  std::string token_variable;    // The one that is set, if any.
  std::string offline_variable;  // The one that forbids requests, if any.
  bool sends_token = true;
  bool links = true;  // The cache's snapshots link to its blobs.
  int64_t head_seconds = 0, get_seconds = 0;
  std::string ca_file, ca_folder;
};

// Makes the environment's paths absolute, for children that run in another folder. Call it before
// any thread starts.
void AnchorPaths();

}  // namespace shardwright::hub
