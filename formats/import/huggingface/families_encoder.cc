// Models with an encoder: BERT, T5 and the vision transformer.
#include <cmath>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/families.h"
#include "formats/import/huggingface/towers.h"

namespace shardwright::huggingface {
namespace {

Scores ReadEncoderScores(Config& config, int64_t layers, double dropout, bool causal = false) {
  Scores scores = ReadScores(config, layers, dropout);
  scores.causal &= causal;
  return scores;
}

Value Pool(const Scope& pooler, const Value& x, const Linear& dense, const Activation& activation) {
  return Call(pooler, {{"dense", dense}, {"activation", activation}},
              pooler.Token("first_token", x, 0));
}

struct Bert {
  Value Encode(const Scope& base) const {
    Net& net = base.net();
    net.Sequence(positions, true);
    const Scope own = base / "embeddings";
    const auto add = [&](const std::string& role, const Value& x, int64_t rows) {
      const Value ids = net.Constant(role + "_ids", {"seq"}, "i64");
      return own.Op("with_" + role, "add",
                    {x, own.Embedding(role + "_embeddings", ids, rows, norm.size)});
    };
    Value x = own.Embedding("word_embeddings", net.Input("input_ids", {"batch", "seq"}), vocabulary,
                            norm.size);
    x = add("position", add("token_type", x, token_types), positions);
    return Call(base, encoder, x);
  }

  Value PredictTokens(const Scope& own, const Value& x) const {
    const Value y = Call(own / "transform",
                         {{"dense", Linear{norm.size, norm.size}},
                          {"transform_act_fn", activation},
                          {"LayerNorm", norm}},
                         x);
    const Value bias = own.Parameter("bias", {vocabulary});
    if (!tied) return own.Linear("decoder", y, norm.size, vocabulary, true);
    return own.Op("decoder", "linear", {y, "bert.embeddings.word_embeddings.weight", bias});
  }

  void operator()(Net& net) const {
    using enum Task;
    const Scope root(net);
    const Scope base = root / (task == kBase ? "" : "bert");
    const int64_t hidden = norm.size;
    const Value x = Encode(base);
    const auto pool = [&] { return Pool(base / "pooler", x, {hidden, hidden}, {"tanh"}); };
    const auto classify = [&](const Value& y) {
      return Call(root, {{"dropout", head_dropout}, {"classifier", Linear{hidden, labels}}}, y);
    };
    const auto relate = [&] {
      return root.Linear("cls.seq_relationship", pool(), hidden, 2, true);
    };
    if (task == kBase) {
      net.Outputs({x, pool()});
    } else if (task == kSequenceClassification) {
      EndInLoss(net, classify(pool()), {"batch"});
    } else if (task == kTokenClassification) {
      EndInLoss(net, classify(x), {"batch", "seq"});
    } else if (task == kQuestionAnswering) {
      EndInSpanLoss(net, root.Linear("qa_outputs", x, hidden, 2, true));
    } else if (task == kNextSentence) {
      EndInLoss(net, relate(), {"batch"});
    } else if (task == kPreTraining) {
      const std::vector logits = {PredictTokens(root / "cls.predictions", x), relate()};
      const std::vector losses = {
          root.Op("token_loss", "cross_entropy",
                  {logits[0], net.Input("labels", {"batch", "seq"})}),
          root.Op("sentence_loss", "cross_entropy",
                  {logits[1], net.Input("next_sentence_label", {"batch"})})};
      net.Outputs({root.Op("loss", "add", losses)}, logits);
    } else {
      EndInLoss(net, PredictTokens(root / "cls.predictions", x), {"batch", "seq"});
    }
  }

  Task task;
  int64_t vocabulary, positions, token_types, labels;
  bool tied;
  Norm norm;
  Activation activation;
  Dropout head_dropout;
  Modules encoder;
};

Builder ReadBert(Config& config, Task task) {
  const int64_t hidden = config.Size("hidden_size", 768);
  const int64_t layers = config.Size("num_hidden_layers", 12);
  const Norm norm{hidden, Norm::kLayer};
  Attention attention = ReadPlainAttention(
      config, hidden, "num_attention_heads", 12,
      ReadEncoderScores(config, layers, config.Share("attention_probs_dropout_prob", 0.1),
                        config.Flag("is_decoder", false)));
  attention.names = {"self.query", "self.key", "self.value", "output.dense"};
  const Mlp mlp =
      Ungated(ReadMlp(config, hidden, 3072, "gelu"), "intermediate.dense", "output.dense");
  const Dropout dropout{config.Share("hidden_dropout_prob", 0.1)};
  const Modules layer = {
      Residual("attn_residual", {{"attention", attention}, {"attention.output.dropout", dropout}}),
      {"attention.output.LayerNorm", norm},
      Residual("mlp_residual", {{"", mlp}, {"output.dropout", dropout}}),
      {"output.LayerNorm", norm}};
  if (const std::string kind = config.Text("position_embedding_type", "absolute");
      Keyword(kind) != "absolute") {
    config.Fail(BadInput("position_embedding_type is ", Quote(kind), ", but only absolute ",
                         "positions can be built, as in transformers 5"));
  }
  return Bert{
      .task = task,
      .vocabulary = config.Size("vocab_size", 30522),
      .positions = config.Size("max_position_embeddings", 512),
      .token_types = config.Size("type_vocab_size", 2),
      .labels = ReadLabelCount(config, task),
      .tied = config.Flag("tie_word_embeddings", true),
      .norm = norm,
      .activation = mlp.activation,
      .head_dropout = {config.Has("classifier_dropout") ? config.Share("classifier_dropout", 0)
                                                        : dropout.ratio},
      .encoder = {{"embeddings.LayerNorm", norm},
                  {"embeddings.dropout", dropout},
                  Stack("encoder.layer", layers, layer)}};
}

struct T5 {
  // The encoder; or, given its result as `memory`, the decoder.
  Value Run(const Scope& own, const Value& table, const Value& ids, const std::string& length,
            const Value& memory) const {
    const Norm norm{mlp.hidden};
    const Dropout dropout{mlp.dropout};
    Modules layer;
    const auto add = [&](const std::string& name, const Block& block) {
      const std::string part = absl::StrCat("layer.", layer.size(), ".");
      layer.push_back(Residual(
          part + "residual",
          {{part + "layer_norm", norm}, {part + name, block}, {part + "dropout", dropout}}));
    };
    Value x = dropout(own / "dropout", own.Op("embed_tokens", "embedding", {table, ids}));
    // The first layer holds the bias of each distance, which all layers add to their scores. The
    // decoder's mask is a part of that, so its attention computes every score too.
    const Scope first = own / "block.0.layer.0.SelfAttention";
    const Value distances = own.net().Constant(own.Name("buckets"), {length, length}, "i64");
    Attention self = attention;
    self.scores.bias = first.Transpose(
        "position_bias",
        first.Embedding("relative_attention_bias", distances, buckets, attention.heads), {2, 0, 1});
    add("SelfAttention", self);
    if (!memory.empty()) {
      Attention cross = attention;
      cross.memory = memory;
      add("EncDecAttention", cross);
    }
    add("DenseReluDense", mlp);
    return Call(own,
                {Stack("block", memory.empty() ? layers : decoder_layers, layer),
                 {"final_layer_norm", norm},
                 {"final_dropout", dropout}},
                x);
  }

  void operator()(Net& net) const {
    const Scope root(net);
    const Scope base = root / (task == Task::kTokenClassification ? "transformer" : "");
    net.Sequence(0, false);
    const Value table = base.Parameter("shared.weight", {vocabulary, mlp.hidden});
    const Value x =
        Run(base / "encoder", table, net.Input("input_ids", {"batch", "seq"}), "seq", "");
    if (task == Task::kEncoder) return net.Outputs({x});
    if (task == Task::kTokenClassification) {
      const Modules head = {{"dropout", head_dropout}, {"classifier", Linear{mlp.hidden, labels}}};
      return EndInLoss(net, Call(root, head, x), {"batch", "seq"});
    }
    const std::string length = net.Given("decoder_seq") > 0 ? "decoder_seq" : "seq";
    if (length == "seq") {
      net.Warn("assumed that targets are as long as inputs; give --dim decoder_seq=N if not");
    }
    if (task == Task::kBase) {
      const Value ids = net.Input("decoder_input_ids", {"batch", length});
      return net.Outputs({Run(base / "decoder", table, ids, length, x)});
    }
    const Value targets = net.Input("labels", {"batch", length});
    const Value ids = root.Op("shift_right", "roll", {targets}, {{"axes", 1}, {"shifts", 1}});
    Value y = Run(base / "decoder", table, ids, length, x);
    if (scales) y = Scale{1 / std::sqrt(mlp.hidden)}(root / "output_scale", y);
    y = LanguageHead(root / "lm_head", y, mlp.hidden, vocabulary, table);
    net.Outputs({root.Op("loss", "cross_entropy", {y, targets})}, {y});
  }

  Task task;
  int64_t vocabulary, layers, decoder_layers, buckets, labels;
  bool scales;
  Attention attention;
  Mlp mlp;
  Dropout head_dropout;
};

Mlp ReadT5Mlp(Config& config, int64_t hidden) {
  const std::string kind = config.Text("feed_forward_proj", "relu");
  std::string_view function = kind;
  const bool gated = config.Flag("is_gated_act", absl::ConsumePrefix(&function, "gated-"));
  return {.hidden = hidden,
          .inner = config.Size("d_ff", 2048),
          .activation = ReadActivation(config, "dense_act_fn", function),
          .names = {gated ? "wi_0" : "", gated ? "wi_1" : "wi", "wo", "act"},
          .dropout = config.Share("dropout_rate", 0.1)};
}

Builder ReadT5(Config& config, Task task) {
  const int64_t hidden = config.Size(config.Either("d_model", "hidden_size"), 512);
  const int64_t layers = config.Size(config.Either("num_layers", "num_hidden_layers"), 6);
  const int64_t heads = config.Size(config.Either("num_heads", "num_attention_heads"), 8);
  // In transformers it follows `num_layers`, but not that key's other name.
  const int64_t usual_decoder = config.Has("num_layers") ? layers : 6;
  const Mlp mlp = ReadT5Mlp(config, hidden);
  const bool tied = config.Flag("tie_word_embeddings", true);
  if (!tied && task == Task::kConditionalGeneration) {
    config.Warn(
        "tie_word_embeddings is ignored, as it is by transformers' class; a checkpoint "
        "with a head of its own has vocab_size x d_model more parameters");
  }
  config.Ignore("is_encoder_decoder");
  return T5{.task = task,
            .vocabulary = config.Size("vocab_size", 32128),
            .layers = layers,
            .decoder_layers = config.Size("num_decoder_layers", usual_decoder, usual_decoder),
            .buckets = config.Size("relative_attention_num_buckets", 32),
            .labels = ReadLabelCount(config, task),
            .scales = config.Flag("scale_decoder_outputs", tied),
            .attention = {.hidden = hidden,
                          .heads = heads,
                          .kv_heads = heads,
                          .head_size = config.Size(config.Either("d_kv", "head_dim"), 64),
                          .scores = ReadEncoderScores(config, layers, mlp.dropout),
                          .names = {"q", "k", "v", "o"},
                          .rotary = ""},
            .mlp = mlp,
            .head_dropout = {config.Share("classifier_dropout", 0)}};
}

Builder ReadVit(Config& config, Task task) {
  const int64_t hidden = config.Size("hidden_size", 768);
  const int64_t layers = config.Size("num_hidden_layers", 12);
  const Patches patches = ReadPatches(config, 224, 16);
  const Norm norm{hidden, Norm::kLayer};
  Attention attention = ReadPlainAttention(
      config, hidden, "num_attention_heads", 12,
      ReadEncoderScores(config, layers, config.Share("attention_probs_dropout_prob", 0)));
  attention.head_size = config.Size("head_dim", attention.head_size);
  attention.qkv_bias = config.Flag("qkv_bias", true);
  const Mlp mlp = Ungated(ReadMlp(config, hidden, 3072, "gelu"), "fc1", "fc2");
  const Dropout dropout{config.Share("hidden_dropout_prob", 0)};
  const Modules layer = {
      Residual("attn_residual",
               {{"layernorm_before", norm}, {"attention", attention}, {"dropout", dropout}}),
      Residual("mlp_residual",
               {{"layernorm_after", norm}, {"mlp", mlp}, {"mlp_dropout", dropout}})};
  const Linear pooler{hidden, config.Size("pooler_output_size", hidden, hidden)};
  const Activation pooler_activation = ReadActivation(config, "pooler_act", "tanh");
  const int64_t labels = ReadLabelCount(config, task);
  return [=](Net& net) {
    const Scope root(net);
    const Scope base = root / (task == Task::kBase ? "" : "vit");
    const Scope own = base / "embeddings";
    Symbols shape = patches.ImageShape();
    shape.insert(shape.begin(), "batch");
    Value x = patches.Embed(own / "patch_embeddings.projection",
                            net.Input("pixel_values", shape, "bf16"), hidden);
    const Value token = own.Parameter("cls_token", {1, 1, hidden});
    const Value positions = own.Parameter("position_embeddings", {1, patches.count() + 1, hidden});
    x = Call(base,
             {{"embeddings.dropout", dropout}, Stack("layers", layers, layer), {"layernorm", norm}},
             WithClassToken(own, x, token, positions, patches.count(), true));
    if (task == Task::kBase) {
      return net.Outputs({x, Pool(base / "pooler", x, pooler, pooler_activation)});
    }
    x = root.Linear("classifier", root.Token("first_token", x, 0), hidden, labels, true);
    EndInLoss(net, x, {"batch"});
  };
}

}  // namespace

std::vector<Family> EncoderFamilies() {
  using enum Task;
  return {
      {"bert",
       "Bert",
       {kMaskedLm, kBase, kCausalLm, kPreTraining, kNextSentence, kSequenceClassification,
        kTokenClassification, kQuestionAnswering},
       ReadBert},
      {"t5", "T5", {kConditionalGeneration, kBase, kEncoder, kTokenClassification}, ReadT5},
      {"vit", "ViT", {kImageClassification, kBase}, ReadVit},
  };
}

}  // namespace shardwright::huggingface
