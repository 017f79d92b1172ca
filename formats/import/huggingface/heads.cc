#include "formats/import/huggingface/heads.h"

namespace shardwright::huggingface {

int64_t ReadLabelCount(Config& config, Task task) {
  if (task < Task::kSequenceClassification) return 0;
  const google::protobuf::Value* names = config.Find("id2label");
  const int listed = names == nullptr ? 0 : names->struct_value().fields_size();
  const int64_t usual = listed > 0 ? listed : 2;
  // With an underscore, it is a leftover of old releases, which may be stale.
  const std::string* key = config.Spelling("num_labels");
  return key != nullptr && key->starts_with('_') ? usual : config.Size("num_labels", usual, usual);
}

Value LanguageHead(const Scope& scope, const Value& x, int64_t hidden, int64_t vocabulary,
                   const Value& tied_weight) {
  return tied_weight.empty() ? scope.Linear("", x, hidden, vocabulary, false)
                             : scope.Op("", "linear", {x, tied_weight});
}

void EndInLoss(Net& net, const Value& logits, const Symbols& labels) {
  net.Outputs({Scope(net).Op("loss", "cross_entropy", {logits, net.Input("labels", labels)})},
              {logits});
}

void EndInSpanLoss(Net& net, const Value& logits) {
  const Value labels = Scope(net).Op(
      "labels", "stack",
      {net.Input("start_positions", {"batch"}), net.Input("end_positions", {"batch"})},
      {{"axis", 1}});
  net.Outputs({Scope(net).Op("loss", "cross_entropy", {logits, labels}, {{"axis", 1}})}, {logits});
}

}  // namespace shardwright::huggingface
