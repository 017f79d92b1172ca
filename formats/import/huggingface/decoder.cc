#include "formats/import/huggingface/decoder.h"

#include "base/status.h"

namespace shardwright::huggingface {
namespace {

constexpr double kPredictionWeight = 0.1;  // Of the mean of those losses; Megatron's default.

class DecoderWriter {
 public:
  DecoderWriter(Net& net, const Decoder& decoder, const std::string& base)
      : net_(net), d_(decoder), root_(net), base_(net, base), text_(base_ / d_.names.text) {}

  // To the last norm's result.
  Value Trunk() {
    net_.Sequence(d_.positions, d_.learns_positions);
    const Value ids = net_.Input("input_ids", {"batch", "seq"});
    const Value images = Images();
    Value x = text_.Embedding(d_.names.embedding, ids, d_.vocabulary, d_.hidden);
    x = Call(text_, d_.after_embedding, x);
    if (!images.empty()) x = Place(images, ids, x);
    return Call(text_, {Stack(d_.names.layers, d_.layers, d_.layer), {d_.names.norm, d_.norm}}, x);
  }

  void EndInLanguageModel(const Value& x) {
    struct Depth {
      Value hidden, labels;
    };
    std::vector<Depth> depths = {{x, net_.Input("labels", {"batch", "seq"})}};
    for (int depth = 0; depth < net_.mtp(); ++depth) {
      // One depth's labels are the tokens that the next is given.
      const Value hidden = Predict(depth, depths.back().hidden, depths.back().labels);
      depths.push_back({hidden, root_.Op(absl::StrCat("labels.mtp", depth + 1), "roll",
                                         {depths.back().labels}, {{"axes", 1}, {"shifts", -1}})});
    }
    const Scope head = root_ / d_.names.head;
    const Value logits =
        Call(head, d_.after_head,
             LanguageHead(head, x, d_.hidden, d_.vocabulary, d_.tied ? Table() : ""));
    Value loss = root_.Op("loss", "cross_entropy", {logits, depths[0].labels});
    const Value weight = d_.tied ? Table() : head.Name("weight");
    for (int depth = 1; depth <= net_.mtp(); ++depth) {
      const std::string name = absl::StrCat("mtp", depth);
      const Scope own = root_ / "loss" / name;
      Value y = LanguageHead(head / name, depths[depth].hidden, d_.hidden, d_.vocabulary, weight);
      y = own.Op("", "cross_entropy", {Call(head / name, d_.after_head, y), depths[depth].labels});
      y = Scale{kPredictionWeight / net_.mtp()}(own / "weighted", y);
      loss = own.Op("total", "add", {loss, y});
    }
    net_.Outputs({loss}, {logits});
  }

 private:
  Value Table() const { return (text_ / d_.names.embedding).Name("weight"); }

  // [batch, tokens, hidden]; or nothing, if the samples have none.
  Value Images() {
    if (!d_.tower) return "";
    const int64_t images = net_.Given("images");
    if (images == 0) {
      net_.Hold([&] { d_.tower(base_, 1); });
      net_.Warn(
          "assumed samples of text alone, so the vision tower is held but not run or "
          "trained; give --dim images=N for N images a sample");
      return "";
    }
    const ImageTokens tokens = d_.tower(base_, images);
    return base_.Reshape("image_tokens", tokens.values,
                         {-1, Product({images, tokens.count}), d_.hidden});
  }

  // Images' tokens take the places of some of the text's.
  Value Place(const Value& images, const Value& ids, const Value& x) {
    const Value mask = base_.Op(
        "is_image", "equal",
        {base_.Reshape("id_column", ids, {0, 0, 1}), net_.Constant("image_token_id", {}, "i64")});
    const Value index =
        base_.Op("image_token_index", "cumsum", {mask},
                 {{"axis", 1}, {"exclusive", 1}, {"result_dtype", std::string_view("i64")}});
    const Value spread =
        base_.Op("spread_images", "gather_nd", {images, index}, {{"batch_dims", 1}});
    return base_.Op("place_images", "where", {mask, spread, x});
  }

  Value Predict(int depth, const Value& before, const Value& tokens) {
    const Prediction::Names& names = d_.prediction.names;
    const std::vector<Modules> layers =
        d_.prediction.layers.empty() ? std::vector<Modules>{d_.layer} : d_.prediction.layers;
    const Scope list = names.list.empty() ? text_ / d_.names.layers : root_ / names.list;
    const int64_t first = (names.list.empty() ? d_.layers : 0) + depth * std::ssize(layers);
    const auto layer = [&](int64_t i) { return list.Item(first + i, d_.layers - 1); };
    const auto owner = [&](int64_t i) {
      return depth == 0 && !names.first_owner.empty() ? root_ / names.first_owner : layer(i);
    };
    const Scope entry = owner(0);
    Value x = entry.Op(d_.names.embedding, "embedding", {Table(), tokens});
    x = entry.Concat("joined", {d_.norm(entry / names.embedding_norm, x),
                                d_.norm(entry / names.hidden_norm, before)});
    x = entry.Linear(names.projection, x, 2 * d_.hidden, d_.hidden, false);
    for (int64_t i = 0; i < std::ssize(layers); ++i) x = Call(layer(i), layers[i], x);
    return d_.norm(owner(std::ssize(layers) - 1) / names.norm, x);
  }

  Net& net_;
  const Decoder& d_;
  Scope root_, base_, text_;
};

void WriteLanguageModel(Net& net, const Decoder& d) {
  if (net.TakeMtp() == 0 && d.prediction.stated > 0) {
    net.Warn(absl::StrCat("num_nextn_predict_layers is ignored, as it is by transformers' class; ",
                          "for multi-token prediction, give --mtp ", d.prediction.stated));
  }
  DecoderWriter writer(net, d, d.names.base);
  writer.EndInLanguageModel(writer.Trunk());
}

}  // namespace

Decoder ReadDecoder(Config& config, Decoder usual) {
  Decoder d = std::move(usual);
  d.vocabulary = config.Size("vocab_size", d.vocabulary);
  d.hidden = config.Size("hidden_size", d.hidden);
  if (d.layers > 0) d.layers = config.Size("num_hidden_layers", d.layers);
  if (d.positions > 0) d.positions = config.Size("max_position_embeddings", d.positions);
  d.tied = config.Flag("tie_word_embeddings", d.tied);
  d.norm.size = d.hidden;
  return d;
}

Modules PreNormLayer(const Norm& norm, Module mixer, Module feed_forward) {
  return {Residual("attn_residual", {{"input_layernorm", norm}, std::move(mixer)}),
          Residual("mlp_residual", {{"post_attention_layernorm", norm}, std::move(feed_forward)})};
}

Builder WithHead(Config& config, Decoder decoder, Task task) {
  const int64_t labels = ReadLabelCount(config, task);
  const bool by_token = task == Task::kTokenClassification;
  const double dropout =
      by_token ? config.Share("classifier_dropout", config.Share("hidden_dropout", 0.1)) : 0;
  const bool bias = by_token && config.Flag("token_classification_bias", true);
  return [d = std::move(decoder), task, labels, dropout, bias](Net& net) {
    const Scope root(net);
    const auto trunk = [&](const std::string& base) { return DecoderWriter(net, d, base).Trunk(); };
    if (task == Task::kBase) {
      net.Outputs({trunk("")});
    } else if (task == Task::kSequenceClassification) {
      const Value all = root.Linear("score", trunk(d.names.base), d.hidden, labels, false);
      EndInLoss(net, root.Token("last_token", all, -1), {"batch"});
    } else if (task == Task::kTokenClassification) {
      const Value x = root.Dropout("dropout", trunk(d.names.base), dropout);
      EndInLoss(net, root.Linear(d.names.token_head, x, d.hidden, labels, bias), {"batch", "seq"});
    } else if (task == Task::kQuestionAnswering) {
      const Value x = trunk(d.names.answering_base.empty() ? d.names.base : d.names.answering_base);
      EndInSpanLoss(net, root.Linear("qa_outputs", x, d.hidden, 2, true));
    } else {
      WriteLanguageModel(net, d);
    }
  };
}

}  // namespace shardwright::huggingface
