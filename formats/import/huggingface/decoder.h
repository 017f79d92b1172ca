// A decoder-only language model: an embedding, a stack of layers, a norm and a head.
#pragma once

#include <string>
#include <vector>

#include "formats/import/huggingface/heads.h"

namespace shardwright::huggingface {

// Turns so many images a sample into [batch x images, tokens, hidden], under the base model's name.
struct ImageTokens {
  Value values;
  int64_t count = 0;  // For each image.
};
using Tower = std::function<ImageTokens(const Scope& base, int64_t images)>;

// Of its depth, and of the layers at each.
inline constexpr int kMostPredictionLayers = 64;

// Multi-token prediction, as in DeepSeek-V3 (arXiv:2412.19437, section 2.2). Each depth joins the
// last one's result with the embedding of one token further on, and runs layers on that.
struct Prediction {
  struct Names {
    std::string list;  // If empty, the layers follow the model's own, in its list.
    std::string embedding_norm = "enorm", hidden_norm = "hnorm", projection = "eh_proj",
                norm = "shared_head.norm";
    std::string first_owner;  // Of those four at the first depth, if they are not in its layers.
  };
  Names names;
  std::vector<Modules> layers;  // Of one depth. If empty, one that is like the model's last.
  int64_t stated = 0;           // The depth that the config states.
};

struct Decoder {
  struct Names {
    std::string base = "model";
    std::string text;  // The language model within the base, if there is more in that.
    std::string embedding = "embed_tokens", layers = "layers", norm = "norm", head = "lm_head";
    std::string token_head = "score";
    std::string answering_base;  // If the class for question answering has another.
  };
  int64_t vocabulary = 0, hidden = 0, layers = 0;
  int64_t positions = 0;  // 0 if there is no longest sequence.
  bool tied = false;
  bool learns_positions = false;  // So a longer sequence is an error.
  Norm norm;
  Names names;
  Modules after_embedding, layer, after_head;
  Prediction prediction;
  Tower tower;
};

// Reads the sizes by their usual keys, with an RMS norm. `usual` has the model type's defaults,
// and 0 for layers or positions that it has no key for.
Decoder ReadDecoder(Config& config, Decoder usual);

// Llama's layer: a norm before each of two residual blocks.
Modules PreNormLayer(const Norm& norm, Module mixer, Module feed_forward);

Builder WithHead(Config& config, Decoder decoder, Task task);

}  // namespace shardwright::huggingface
