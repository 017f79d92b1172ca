#include "service/server/core/result_cache.h"

namespace shardwright {
namespace {

int64_t PeakMemory(const Bytes& result) {
  constexpr int64_t kBookkeepingBytes = 256;
  return static_cast<int64_t>(result->size()) + kBookkeepingBytes;
}

}  // namespace

Bytes ResultCache::Find(std::string_view key) {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->result;
}

void ResultCache::Add(const std::string& key, Bytes result) {
  if (PeakMemory(result) > most_bytes_ || by_key_.contains(key)) return;
  bytes_ += PeakMemory(result);
  entries_.push_front({key, std::move(result)});
  by_key_[entries_.front().key] = entries_.begin();
  while (bytes_ > most_bytes_) {
    bytes_ -= PeakMemory(entries_.back().result);
    by_key_.erase(entries_.back().key);
    entries_.pop_back();
  }
}

}  // namespace shardwright
