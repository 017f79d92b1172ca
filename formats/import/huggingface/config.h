#pragma once

#include <google/protobuf/struct.pb.h>

#include <array>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "formats/import/huggingface/unknown_keys.h"

namespace shardwright::huggingface {

template <typename... Pieces>
absl::Status NotBuiltIn(const Pieces&... pieces) {
  return absl::UnimplementedError(absl::StrCat(pieces...));
}

// Typed reading of a config.json. A value of the wrong kind gives a harmless one, and an error in
// Finish(). Keys are compared in any letter case.
class Config {
 public:
  explicit Config(const google::protobuf::Struct& fields) : fields_(fields) {}

  // Null if it is absent.
  const google::protobuf::Value* Find(std::string_view key) const;
  const std::string* Spelling(std::string_view key) const;
  // It is neither absent nor null.
  bool Has(std::string_view key) const;

  // The object under `key`, or an empty one. Its `model_type`, if any, must be one of `types`.
  Config& Section(std::string_view key, std::string_view types);
  // Keys that mean nothing here, or only repeat what the model type does. Spaces separate them.
  void Ignore(std::string_view keys);

  // Of two names for one key, that which the file uses. If it has both, they must agree.
  std::string_view Either(std::string_view key, std::string_view alias);

  // A size from 1 to 2^31. `fallback` if it is absent, and `if_null` if it is null.
  int64_t Size(std::string_view key, int64_t fallback,
               std::optional<int64_t> if_null = std::nullopt);
  // A height and a width, or one size for both.
  std::array<int64_t, 2> Pair(std::string_view key, int64_t fallback);
  // From 0 to 2^31, and 0 if it is null.
  int64_t Count(std::string_view key, int64_t fallback);
  // From 0 to 1, and 0 if it is null.
  double Share(std::string_view key, double fallback);
  // Not negative, and 0 if it is null.
  double Number(std::string_view key, double fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::string_view fallback);
  std::vector<double> Numbers(std::string_view key, std::vector<double> if_absent_or_null = {});
  // Empty if it is absent or null.
  std::vector<std::string> Texts(std::string_view key);

  // For values that do not go together.
  void Fail(const absl::Status& status) { failure_.Update(status); }
  void NeedMultiple(std::string_view key, int64_t size, std::string_view of, int64_t unit);
  bool ok() const { return status_.ok() && failure_.ok(); }
  void Warn(std::string warning) { warnings_.push_back(std::move(warning)); }

  // Once all keys are read, in the sections too. A value of the wrong kind is reported first, and
  // then an unknown key, since either may be the cause of what Fail() was given.
  absl::Status Finish();
  // Complete after Finish().
  const std::vector<std::string>& warnings() const { return warnings_; }
  // Whether each value that was read is of the right kind. Unknown keys do not count.
  const absl::Status& status() const { return status_; }
  // The fields, with those that were read in their usual spelling, and with the defaults taken.
  // Those are text, as any number or truth value may be.
  google::protobuf::Struct Resolved() const;

 private:
  // As Find(), and notes an absent key with what it is taken to be.
  const google::protobuf::Value* Read(std::string_view key, std::string fallback);
  int64_t Whole(std::string_view key, const google::protobuf::Value& value, int64_t least);
  absl::Status CheckKeys() const;
  absl::Status CheckNoneOutside(const Config& section) const;
  void Reject(std::string_view key, std::string_view needs);

  const google::protobuf::Struct& fields_;
  absl::Status status_, failure_;
  KeysRead read_;
  std::set<std::string> names_read_;
  std::vector<std::string> warnings_;
  std::string name_;  // Of a section.
  std::list<Config> sections_;
};

}  // namespace shardwright::huggingface
