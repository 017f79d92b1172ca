#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "service/server/core/bytes.h"

namespace shardwright {

// Keeps the results that were used last, up to a size. Not thread-safe.
class ResultCache {
 public:
  explicit ResultCache(int64_t most_bytes) : most_bytes_(most_bytes) {}

  Bytes Find(std::string_view key);  // Null if it is absent.
  void Add(const std::string& key, Bytes result);

  int64_t bytes() const { return bytes_; }

 private:
  struct Entry {
    std::string key;
    Bytes result;
  };

  int64_t most_bytes_;
  int64_t bytes_ = 0;
  std::list<Entry> entries_;  // The last used first.
  absl::flat_hash_map<std::string_view, std::list<Entry>::iterator> by_key_;
};

}  // namespace shardwright
