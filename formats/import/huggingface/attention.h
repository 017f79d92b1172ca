// The kinds of softmax attention.
#pragma once

#include <string>

#include "formats/import/huggingface/layer.h"

namespace shardwright::huggingface {

// Which keys a query sees, and what is done to its scores.
struct Scores {
  bool causal = true;
  double dropout = 0;
  int64_t window = 0, chunk = 0;  // 0 for none. They hold in the `local` layers.
  Pattern local = From(0);
  double softcap = 0;
  bool sinks = false;
  Value bias;  // A tensor that is added to them.
};

// How a model type limits what some layers see.
struct Windows {
  enum Listing : uint8_t {
    kMustAgree,  // The type does not read `layer_types`, so that may only repeat `layers`.
    kFollowed,   // It replaces `layers`.
    kOtherUse,   // It is not about windows.
  };
  int64_t size = 0;  // 0 for none.
  Pattern layers = From(0);
  Listing listing = kMustAgree;
  bool chunked = false;  // They are fixed chunks, and do not slide.
};

// Reads the keys that all types share.
Scores ReadScores(Config& config, int64_t layers, double dropout, const Windows& windows = {});

// Multi-head attention, in which groups of query heads may share keys and values.
struct Attention {
  enum class Projection : uint8_t {
    kSeparate,
    kFusedByRole,  // One weight, named `names.q`, holds all queries, then keys, then values.
    kFusedByHead,  // It holds each head's query, key and value together.
  };
  enum class QkNorm : uint8_t { kNone, kHead, kWeightlessHead, kAllHeads };
  struct Names {
    std::string q = "q_proj", k = "k_proj", v = "v_proj", output = "o_proj";
  };
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, heads = 0, kv_heads = 0, head_size = 0;
  Scores scores;
  Names names;
  Projection projection = Projection::kSeparate;
  bool qkv_bias = false, output_bias = false, transposed = false;
  QkNorm qk_norm = QkNorm::kNone;
  std::string rotary = "model.rotary_emb";  // The name of its tables; empty for none.
  std::string length = "seq";               // Of those tables.
  bool temperature = false;                 // Queries are scaled by their position.
  bool gated = false;                       // The query's projection also gates each head.
  Value memory;                             // What keys and values are made from, if not the input.
};

// A model type's defaults. Key heads and a head size of 0 follow from the query heads.
struct HeadDefaults {
  int64_t heads = 32, kv_heads = 0, head_size = 0;
};
Attention ReadAttention(Config& config, int64_t hidden, int64_t layers, const HeadDefaults& usual,
                        const Windows& windows = {});
// Sets both biases by `attention_bias`.
Attention WithBias(Config& config, Attention attention, bool usual = false);

// As many key heads as query heads, which divide the hidden size; biases; and no rotary embedding.
// `key` names the number of heads.
Attention ReadPlainAttention(Config& config, int64_t hidden, std::string_view key, int64_t usual,
                             Scores scores);

// DeepSeek's. Keys and values are expanded from one small latent. Only a part of each query and key
// is rotated, and all heads share that part of the key.
struct LatentAttention {
  Value operator()(const Scope& scope, const Value& x) const;

  int64_t hidden = 0, heads = 0;
  int64_t query_rank = 0;  // 0 if queries have no latent.
  int64_t kv_rank = 0, plain_size = 0, rotary_size = 0, value_size = 0;
  bool bias = false;
  Scores scores;
};

}  // namespace shardwright::huggingface
