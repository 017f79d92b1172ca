// The keys that say how every model type's layers attend.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/huggingface/config.h"

namespace shardwright {

struct AttentionOptions {
  bool causal = true;
  int64_t window = 0;  // 0 for none.
  double dropout = 0;
};

class AttentionKeys {
 public:
  // What a model type's own keys say.
  struct Own {
    int64_t layers = 0;
    double dropout = 0;
    int64_t window = 0, first_windowed_layer = 0;
    bool follows_layer_types = false;  // In other types, `layer_types` may only agree.
  };
  static absl::StatusOr<AttentionKeys> Read(Config& config, const Own& own);

  AttentionOptions Of(int64_t layer) const;

 private:
  Own own_;
  bool causal_ = true;
  std::vector<bool> windowed_;  // By layer, if the file lists them.
};

// The entries of a list such as `layer_types`, as whether each is `second` and not `first`. Empty
// if the key is absent.
absl::StatusOr<std::vector<bool>> ReadLayerKinds(Config& config, std::string_view key,
                                                 int64_t layers, std::string_view first,
                                                 std::string_view second);

}  // namespace shardwright
