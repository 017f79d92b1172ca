#pragma once

#include <google/protobuf/struct.pb.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "formats/import/huggingface/unknown_keys.h"

namespace shardwright {

// Typed reading of a config.json. A value of the wrong kind gives the fallback, and an error in
// status(). Keys are compared in any letter case.
class Config {
 public:
  explicit Config(const google::protobuf::Struct& fields) : fields_(fields) {}

  // Null if it is absent.
  const google::protobuf::Value* Find(std::string_view key) const;

  // Of two names for one key, that which the file uses. If it has both, they must agree.
  std::string_view Either(std::string_view key, std::string_view alias);

  // A size from 1 to 2^31. `fallback` if it is absent, and `if_null` if it is null.
  int64_t Size(std::string_view key, int64_t fallback,
               std::optional<int64_t> if_null = std::nullopt);
  // From 0 to 2^31, and 0 if it is null.
  int64_t Count(std::string_view key, int64_t fallback);
  // From 0 to 1, and 0 if it is null.
  double Share(std::string_view key, double fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::string_view fallback);
  // Both are empty if it is absent or null.
  std::vector<double> Numbers(std::string_view key);
  std::vector<std::string> Texts(std::string_view key);

  const absl::Status& status() const { return status_; }
  // Once all keys are read: status(), or else an error if a key that took its fallback seems to be
  // in the file under another name.
  absl::Status Finish() const;

 private:
  // As Find(), and notes an absent key with what it is taken to be.
  const google::protobuf::Value* Read(std::string_view key, std::string fallback);
  int64_t Whole(std::string_view key, const google::protobuf::Value& value, int64_t least);
  void Reject(std::string_view key, std::string_view needs);

  const google::protobuf::Struct& fields_;
  absl::Status status_;
  KeysRead read_;
};

}  // namespace shardwright
