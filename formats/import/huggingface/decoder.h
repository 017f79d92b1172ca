// The pieces that decoder-only language models are made of. Each adds operators and parameters
// under a module's name, and returns the name of its result.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/import/huggingface/attention_keys.h"
#include "formats/import/huggingface/config.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

class Decoder {
 public:
  // Declares the inputs `input_ids` and `labels`, the labels being shifted already.
  Decoder();

  v1::Graph& graph() { return graph_; }
  v1::Op& last_op() { return *graph_.mutable_ops()->rbegin(); }

  std::string Op(const std::string& name, std::string_view type,
                 const std::vector<std::string>& inputs);
  std::string Parameter(const std::string& name, const std::vector<int64_t>& shape);
  // A constant whose first dimension is the sequence.
  std::string Table(const std::string& name, const std::vector<int64_t>& rest,
                    std::string_view dtype);

  // The weight is [out, in], or for `transposed`, as in GPT-2, [in, out].
  std::string Linear(const std::string& name, const std::string& x, int64_t in, int64_t out,
                     bool bias, bool transposed = false);
  std::string Norm(const std::string& name, const std::string& x, int64_t size, bool layer_norm);
  std::string Activation(const std::string& name, const std::string& x, const std::string& kind);
  std::string Dropout(const std::string& name, const std::string& x, double ratio);

  std::string GatedMlp(const std::string& name, const std::string& x, int64_t hidden,
                       int64_t intermediate, bool bias, const std::string& activation);
  // Along the last dimension.
  std::array<std::string, 2> Split(const std::string& name, const std::string& x, int64_t first,
                                   int64_t second);
  // By the tables that RotaryModel() declares.
  std::string Rotary(const std::string& name, const std::string& x);

  // From [batch, seq, heads x size] to [batch, heads, seq, size].
  std::string Heads(const std::string& name, const std::string& x, int64_t heads);
  // Attention, and back to [batch, seq, heads x size].
  std::string Attention(const std::string& name, const std::vector<std::string>& qkv,
                        const AttentionOptions& options);

  // Adds the layer of this number, which reads x.
  using Layer = absl::FunctionRef<std::string(int64_t layer, const std::string& x)>;
  using IsSparse = absl::FunctionRef<bool(int64_t layer)>;
  // All the layers, after which come only a norm and Finish(). A model that would be over the limit
  // on operators is refused first. Layers that are alike in `is_sparse` must be alike in size.
  absl::StatusOr<std::string> Stack(std::string x, int64_t layers, IsSparse is_sparse, Layer add);

  // Adds the head, on `tied_weight` unless that is empty, and the loss.
  v1::Graph Finish(const std::string& x, int64_t hidden, int64_t vocabulary,
                   const std::string& tied_weight) &&;

  struct Frame {
    int64_t vocabulary, hidden, layers, positions, rotary_size;
    bool tied;
  };
  // Adds a layer's module of this name, which reads x.
  using Block =
      absl::FunctionRef<std::string(int64_t layer, const std::string& name, const std::string& x)>;
  // A whole model in Llama's frame: rotary tables, and RMS norms before each block. Like Finish(),
  // it takes the graph away.
  absl::StatusOr<v1::Graph> RotaryModel(const Frame& frame, IsSparse is_sparse, Block attention,
                                        Block mlp);

 private:
  int OperatorsOf(int64_t layer, Layer add);

  v1::Graph graph_;
};

// One for each family of model types.
absl::StatusOr<v1::Graph> BuildLlamaLike(const std::string& model_type, Config& config);
absl::StatusOr<v1::Graph> BuildDeepseek(Config& config);
absl::StatusOr<v1::Graph> BuildGpt2(Config& config);

}  // namespace shardwright
