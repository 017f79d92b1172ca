// What a class puts on its base model: a head and a loss.
#pragma once

#include <functional>

#include "formats/import/huggingface/layer.h"

namespace shardwright::huggingface {

// By the end of a class's name.
enum class Task : uint8_t {
  kBase,
  kEncoder,
  kCausalLm,
  kMaskedLm,
  kConditionalGeneration,
  kPreTraining,
  kNextSentence,
  kSequenceClassification,
  kTokenClassification,
  kQuestionAnswering,
  kImageClassification,
};

// Writes the whole model, once its config has been read and checked.
using Builder = std::function<void(Net& net)>;

// Of a classifier; for any other task, 0.
int64_t ReadLabelCount(Config& config, Task task);

// To the vocabulary, by `tied_weight` unless that is empty.
Value LanguageHead(const Scope& scope, const Value& x, int64_t hidden, int64_t vocabulary,
                   const Value& tied_weight);

// Ends the model in the cross-entropy of the input `labels`, of this shape. For inference it ends
// in the logits.
void EndInLoss(Net& net, const Value& logits, const Symbols& labels);
// The same for the logits [batch, seq, 2] of an answer's first and last token.
void EndInSpanLoss(Net& net, const Value& logits);

}  // namespace shardwright::huggingface
