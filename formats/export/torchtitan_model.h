// A model of transformers, as the code that builds the same model in torchtitan.
#pragma once

#include <google/protobuf/struct.pb.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

namespace shardwright {

inline std::string PythonNumber(double number) { return absl::StrFormat("%.15g", number); }
inline std::string PythonBool(bool flag) { return flag ? "True" : "False"; }

// All that decides what the model computes. What a model lacks keeps its default.
struct TorchtitanModel {
  struct Latent {
    int64_t query_rank = 0, kv_rank = 0, plain_size = 0, value_size = 0;
    double mscale = 1;

    bool operator==(const Latent&) const = default;
  };
  struct Experts {
    int64_t count = 0, chosen = 0, inner = 0, shared = 0;
    std::vector<int64_t> dense_layers;
    bool normalized = true, sigmoid = false;
    int64_t groups = 0, chosen_groups = 0;
    double scale = 1, limit = 0;

    bool operator==(const Experts&) const = default;
  };

  // Bad input that names the feature, if torchtitan would compute another model on sequences of
  // `seq` tokens. The config has its family's defaults.
  static absl::StatusOr<TorchtitanModel> From(const google::protobuf::Struct& config, int64_t seq);

  // Of the keys and values of one token, in one layer.
  int64_t KeyValueWidth() const;
  // The flavor of its family that is this very model, and takes `seq` tokens; or empty.
  std::string_view Flavor(int64_t seq) const;
  // The Python function `_model(parallelism)`, which reads SEQ_LEN, VOCAB_SIZE and ATTENTION.
  std::string ToPython(int64_t seq) const;

  bool operator==(const TorchtitanModel&) const = default;

  std::string family;  // Its folder in torchtitan/models. Empty if the model is not known.
  int64_t vocabulary = 0, hidden = 0, layers = 0, heads = 0, kv_heads = 0;
  int64_t head_size = 0;  // Under latent attention, of the rotary part.
  int64_t inner = 0;
  bool tied = false, qk_norm = false, qkv_bias = false, output_bias = false;
  double epsilon = 0, theta = 0;
  std::string rope_scaling;  // The arguments of RoPE.Config, each after a comma.
  int64_t window = 0;
  std::vector<int64_t> window_layers;
  Latent latent;
  Experts experts;
};

}  // namespace shardwright
