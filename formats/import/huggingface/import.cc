#include "formats/import/huggingface/import.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/huggingface/families.h"
#include "formats/import/huggingface/source.h"

namespace shardwright::huggingface {
namespace {

constexpr std::pair<std::string_view, Task> kClassEndings[] = {
    {"Model", Task::kBase},
    {"EncoderModel", Task::kEncoder},
    {"ForCausalLM", Task::kCausalLm},
    {"LMHeadModel", Task::kCausalLm},
    {"ForMaskedLM", Task::kMaskedLm},
    {"ForConditionalGeneration", Task::kConditionalGeneration},
    {"WithLMHeadModel", Task::kConditionalGeneration},
    {"ForPreTraining", Task::kPreTraining},
    {"ForNextSentencePrediction", Task::kNextSentence},
    {"ForSequenceClassification", Task::kSequenceClassification},
    {"ForTokenClassification", Task::kTokenClassification},
    {"ForQuestionAnswering", Task::kQuestionAnswering},
    {"ForImageClassification", Task::kImageClassification},
};

std::vector<Family> AllFamilies() {
  std::vector<Family> all;
  for (const auto some : {DenseFamilies, SparseFamilies, RecurrentFamilies, VisionLanguageFamilies,
                          EncoderFamilies}) {
    std::ranges::move(some(), std::back_inserter(all));
  }
  std::ranges::sort(all, {}, &Family::type);
  return all;
}

absl::StatusOr<const Family*> FindFamily(Config& config, const std::vector<Family>& all) {
  const std::string given = config.Text("model_type", "");
  std::vector<std::string_view> types;
  for (const Family& family : all) {
    if (Keyword(family.type) == Keyword(given)) return &family;
    types.push_back(family.type);
  }
  const std::string known = "; the types that are built in are " + absl::StrJoin(types, ", ");
  if (given.empty()) return BadInput("model_type is missing", known);
  return NotBuiltIn("model_type is ", Quote(given), known);
}

std::optional<Task> TaskOfClass(const Family& family, std::string_view name) {
  for (const std::string_view start : absl::StrSplit(family.classes, ' ')) {
    for (const auto& [ending, task] : kClassEndings) {
      if (Keyword(name) == Keyword(start) + Keyword(ending) &&
          std::ranges::count(family.tasks, task) > 0) {
        return task;
      }
    }
  }
  return std::nullopt;
}

absl::StatusOr<Task> FindTask(Config& config, const Family& family,
                              const std::vector<Family>& all) {
  const std::vector<std::string> names = config.Texts("architectures");
  if (names.empty()) return family.tasks[0];
  if (const std::optional<Task> task = TaskOfClass(family, names[0])) return *task;
  if (std::ranges::any_of(all,
                          [&](const Family& f) { return TaskOfClass(f, names[0]).has_value(); })) {
    return BadInput("architectures names ", Quote(names[0]), ", which is not the class of ",
                    "model_type ", Quote(family.type), "; correct one of them");
  }
  return NotBuiltIn("architectures names ", Quote(names[0]), ", a class that is not built in");
}

absl::StatusOr<v1::Graph> Import(Config& config, int mtp, const NamedSizes& dims) {
  if (mtp < 0 || mtp > kMostPredictionLayers) {
    return BadInput("--mtp is ", mtp, "; use 0 to ", kMostPredictionLayers);
  }
  const std::vector<Family> all = AllFamilies();
  SW_ASSIGN_OR_RETURN(const Family* family, FindFamily(config, all));
  SW_ASSIGN_OR_RETURN(const Task task, FindTask(config, *family, all));
  const Builder write = family->read(config, task);
  SW_RETURN_IF_ERROR(config.Finish());
  Net net(mtp, dims);
  for (const std::string& warning : config.warnings()) net.Warn(warning);
  if (config.Has("quantization_config")) {
    net.Warn("quantization_config is ignored: the weights are planned at full width");
  }
  write(net);
  SW_ASSIGN_OR_RETURN(v1::Graph graph, std::move(net).Finish());
  if (graph.mtp() != mtp) {
    return BadInput("--mtp needs a causal language model without an encoder, which this is not");
  }
  graph.set_name(family->type);
  google::protobuf::Struct resolved = config.Resolved();
  (*resolved.mutable_fields())["model_type"].set_string_value(family->type);
  graph.mutable_source()->set_config(PublicJson(resolved));
  v1::Dimension& batch = *graph.add_dims();
  batch.set_name("batch");
  batch.set_example(1);
  return graph;
}

}  // namespace

Family DecoderFamily(std::string_view type, std::string_view classes, Decoder (*read)(Config&)) {
  using enum Task;
  return {type,
          classes,
          {kCausalLm, kBase, kSequenceClassification, kTokenClassification, kQuestionAnswering},
          [read](Config& config, Task task) { return WithHead(config, read(config), task); }};
}

}  // namespace shardwright::huggingface

namespace shardwright {

absl::StatusOr<v1::Graph> ImportHuggingFace(const google::protobuf::Struct& fields, int mtp,
                                            const NamedSizes& dims) {
  huggingface::Config config(fields);
  return huggingface::Import(config, mtp, dims);
}

}  // namespace shardwright
