// Messages as the server holds them: unparsed, shared, and counted.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace shardwright {

using Bytes = std::shared_ptr<const std::string>;

// Thread-safe. The bytes may outlive it.
class ByteCounter {
 public:
  Bytes Hold(std::string text) const {
    *total_ += static_cast<int64_t>(text.size());
    return {new std::string(std::move(text)), [total = total_](const std::string* held) {
              *total -= static_cast<int64_t>(held->size());
              delete held;
            }};
  }

  int64_t total() const { return *total_; }

 private:
  std::shared_ptr<std::atomic<int64_t>> total_ = std::make_shared<std::atomic<int64_t>>(0);
};

}  // namespace shardwright
