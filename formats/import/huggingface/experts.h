// The sparse mixture of experts that takes the place of a decoder's MLP.
#pragma once

#include <string>
#include <string_view>

#include "formats/import/huggingface/decoder.h"

namespace shardwright {

struct Experts {
  // The keys that differ between model types.
  struct Keys {
    std::string_view count;  // `num_local_experts` is read too.
    int64_t default_count, default_chosen;
  };
  // Reads `count` and `chosen`. A wrong kind of value is left in the config's status.
  absl::Status ReadCounts(Config& config, const Keys& keys);

  // No model type reads `mlp_layer_types`, so it may only agree with their own keys.
  static absl::Status CheckListed(Config& config, int64_t layers, Decoder::IsSparse is_sparse);

  // Each token of the input goes through its chosen experts.
  std::string Add(Decoder& net, const std::string& name, const std::string& input) const;

  int64_t count = 0, chosen = 0;
  int64_t hidden = 0, intermediate = 0;
  std::string activation;
  std::string scoring = "softmax";  // The operator that turns the router's logits into scores.
  bool normalized = true;           // A token's chosen scores are scaled to add up to 1.
  double jitter = 0;                // In training, the input is first scaled by noise of this size.
};

}  // namespace shardwright
