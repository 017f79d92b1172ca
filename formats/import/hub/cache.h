// One model's config.json in the cache that huggingface_hub keeps:
//
//   models--OWNER--NAME/refs/REVISION                  holds a commit
//   models--OWNER--NAME/snapshots/COMMIT/config.json   links to a blob
//   models--OWNER--NAME/blobs/ETAG
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "formats/import/hub/name.h"
#include "formats/import/hub/settings.h"

namespace shardwright::hub {

// Whether a commit or an ETag that a server gave can be a file's name.
bool IsPlainName(std::string_view text);

// Each write is atomic, so any number of processes may share it. One that fails is left undone: a
// cache may be read-only.
class Cache {
 public:
  Cache(const Settings& settings, const Name& name);

  // The commit that the name's revision had when it was last fetched, or nothing.
  std::string Commit() const;
  void SetCommit(const std::string& commit) const;

  std::optional<std::string> Read(const std::string& commit) const;
  void Write(const std::string& commit, const std::string& etag, std::string_view text) const;

 private:
  std::filesystem::path Snapshot(const std::string& commit) const;

  std::filesystem::path folder_;
  std::string revision_;
  bool links_;
};

}  // namespace shardwright::hub
