#pragma once

#include <google/protobuf/struct.pb.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace shardwright {

// Typed reading of a config.json. A value of the wrong kind gives the fallback, and an error in
// status(). Keys are compared in any letter case.
class Config {
 public:
  explicit Config(const google::protobuf::Struct& fields) : fields_(fields) {}

  // Null if it is absent.
  const google::protobuf::Value* Find(std::string_view key) const;

  // A size from 1 to 2^31. `fallback` if it is absent, and `if_null` if it is null.
  int64_t Size(std::string_view key, int64_t fallback,
               std::optional<int64_t> if_null = std::nullopt);
  double Number(std::string_view key, double fallback);
  std::vector<double> Numbers(std::string_view key);  // Empty if it is absent or null.
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::string_view fallback);

  const absl::Status& status() const { return status_; }

 private:
  void Reject(std::string_view key, std::string_view needs);

  const google::protobuf::Struct& fields_;
  absl::Status status_;
};

}  // namespace shardwright
