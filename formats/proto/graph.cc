#include "formats/proto/graph.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/text.h"
#include "formats/io/json_fields.h"
#include "formats/proto/units.h"
#include "formats/proto/version.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

absl::StatusOr<TensorSource> FromProto(const v1::Tensor& tensor) {
  TensorSource source{.name = tensor.name(),
                      .trainable = !tensor.has_trainable() || tensor.trainable(),
                      .updated_by = tensor.updated_by(),
                      .frozen = tensor.frozen()};
  if (tensor.frozen() && tensor.trainable()) return BadInput("it is both trainable and frozen");
  for (const google::protobuf::Value& size : tensor.shape()) {
    if (size.has_number_value()) {
      source.shape.push_back(absl::StrFormat("%.17g", size.number_value()));
    } else if (!size.string_value().empty()) {
      source.shape.push_back(size.string_value());
    } else {
      return BadInput("each size in a shape must be a number, or a name such as \"batch\"");
    }
  }
  if (!tensor.dtype().empty()) {
    SW_ASSIGN_OR_RETURN(source.dtype, ParseDType(tensor.dtype()));
  }
  if (!tensor.values().empty()) {
    source.values.emplace(tensor.values().begin(), tensor.values().end());
  }
  return source;
}

// Paddle's `mul` and `cast` are not ours, and have attributes that no other framework has.
bool MeansPaddles(const OpSource& op) {
  const auto is_paddles = [](const auto& attribute) {
    const std::string key = Keyword(attribute.first);
    return key.ends_with("numcoldims") || key == "indtype";
  };
  return std::ranges::any_of(op.attrs, is_paddles) &&
         FindOperator("paddle:" + op.type, op.inputs.size()) != nullptr;
}

absl::StatusOr<OpSource> FromProto(const v1::Op& op) {
  OpSource source{op.name(),
                  op.type(),
                  {op.inputs().begin(), op.inputs().end()},
                  {op.outputs().begin(), op.outputs().end()}};
  for (const auto& [name, value] : op.attrs()) {
    if (value.has_null_value()) continue;
    if (value.has_string_value()) {
      source.attrs[name] = value.string_value();
      continue;
    }
    std::vector<double> numbers;
    const auto add = [&](const google::protobuf::Value& item) {
      const std::optional<double> number = NumberOf(item);
      if (number) numbers.push_back(*number);
      return number.has_value();
    };
    if (!(value.has_list_value() ? std::ranges::all_of(value.list_value().values(), add)
                                 : add(value))) {
      return BadInput("attribute ", Quote(name),
                      " must be a number, true or false, a list of numbers, or text");
    }
    source.attrs[name] = std::move(numbers);
  }
  if (MeansPaddles(source)) source.type.insert(0, "paddle:");
  return source;
}

template <typename Messages, typename Source>
absl::Status ConvertAll(const Messages& messages, std::string_view kind,
                        std::vector<Source>& sources) {
  sources.reserve(messages.size());
  for (const auto& message : messages) {
    absl::StatusOr<Source> source = FromProto(message);
    if (!source.ok()) return At(absl::StrCat(kind, " ", Quote(message.name())), source.status());
    sources.push_back(*std::move(source));
  }
  return absl::OkStatus();
}

absl::StatusOr<FineTuning> FineTuningOf(const v1::JobOptions& options) {
  if (options.lora() < 0) return BadInput("--lora is ", options.lora(), "; give a positive rank");
  if (options.lora() == 0 && !options.lora_targets().empty()) {
    return BadInput("--lora-targets needs --lora RANK");
  }
  FineTuning own{.lora_rank = options.lora()};
  for (const std::string& target : options.lora_targets()) {
    own.lora_targets.emplace_back(absl::StripAsciiWhitespace(target));
  }
  // PEFT's word for the default.
  if (own.lora_targets.size() == 1 && Keyword(own.lora_targets[0]) == "alllinear") {
    own.lora_targets.clear();
  }
  for (const std::string& glob : options.freeze()) {
    own.freeze.emplace_back(absl::StripAsciiWhitespace(glob));
  }
  if (!v1::FrozenDtype_IsValid(options.frozen_dtype())) {
    return BadInput("--frozen-dtype must be nf4, int8 or fp8");
  }
  if (options.frozen_dtype() == v1::FROZEN_DTYPE_NF4) own.frozen_dtype = DType::kNF4;
  if (options.frozen_dtype() == v1::FROZEN_DTYPE_INT8) own.frozen_dtype = DType::kQI8;
  if (options.frozen_dtype() == v1::FROZEN_DTYPE_FP8) own.frozen_dtype = DType::kQF8;
  return own;
}

}  // namespace

absl::StatusOr<GraphSource> GraphFromProto(const v1::Graph& graph) {
  SW_RETURN_IF_ERROR(CheckFormatVersion(graph.format_version()));
  GraphSource source{
      .name = graph.name(),
      .outputs = {graph.outputs().begin(), graph.outputs().end()},
      .inference_outputs = {graph.inference_outputs().begin(), graph.inference_outputs().end()},
      .holds_backward = graph.holds_backward(),
      .plain_parameters = graph.plain_parameters(),
      .outputs_like_inputs = graph.outputs_like_inputs(),
      .eager = graph.has_capture(),
      .warnings = {graph.warnings().begin(), graph.warnings().end()},
      .mtp = graph.mtp()};
  SW_RETURN_IF_ERROR(ConvertAll(graph.inputs(), "input", source.inputs));
  SW_RETURN_IF_ERROR(ConvertAll(graph.parameters(), "parameter", source.parameters));
  SW_RETURN_IF_ERROR(ConvertAll(graph.constants(), "constant", source.constants));
  SW_RETURN_IF_ERROR(ConvertAll(graph.results(), "result", source.results));
  SW_RETURN_IF_ERROR(ConvertAll(graph.ops(), "operator", source.ops));
  for (const v1::Dimension& dim : graph.dims()) {
    source.dims.push_back({dim.name(), dim.example(), dim.max(), dim.advised_max(), dim.assumed()});
  }
  return source;
}

absl::StatusOr<ModelOptions> ModelOptionsFromProto(const v1::JobOptions& options) {
  SW_ASSIGN_OR_RETURN(const int64_t batch, BatchOf(options));
  ModelOptions result{
      .dimensions = {batch, options.seq(), {options.dims().begin(), options.dims().end()}},
      .inference = options.inference(),
      .fusion = !options.no_fusion(),
      .mtp = options.mtp()};
  SW_ASSIGN_OR_RETURN(result.fine_tuning, FineTuningOf(options));
  result.stated_routing = options.expert_imbalance() > 0;
  result.gathers_results = options.feed() == "batch";
  if (!options.feed().empty() && !result.gathers_results && options.feed() != "rows") {
    return BadInput("--feed is ", Quote(options.feed()), "; use rows or batch",
                    Suggestion(options.feed(), {"rows", "batch"}));
  }
  if (options.dtype().empty()) return result;
  const absl::StatusOr<DType> dtype =
      RecipeOf(options.dtype()) == Recipe::kWide ? ParseDType(options.dtype()) : DType::kBF16;
  if (!dtype.ok() || !IsFloat(*dtype) || DTypeBytes(*dtype) < 2) {
    std::vector<std::string> names = {"bfloat16", "float16", "float32", "f64", "f32", "f16"};
    for (const RecipeFacts& recipe : kRecipes) names.emplace_back(recipe.name);
    return BadInput("--dtype is ", Quote(options.dtype()),
                    "; use f64, f32, f16 or bf16, or the recipe fp8, fp8-rowwise, mxfp8 or nvfp4",
                    dtype.ok() ? "" : Suggestion(options.dtype(), names));
  }
  result.float_type = *dtype;
  return result;
}

bool ReplaceFp8(const v1::Plan& saved, v1::JobOptions& options) {
  // Later plans all list that peak.
  const bool has_recipes = saved.has_allocation() || saved.cluster().device().has_f4_teraflops();
  if (has_recipes || ParseDType(options.dtype()).value_or(DType::kF32) != DType::kF8) return false;
  options.set_dtype("bf16");
  return true;
}

Recipe RecipeOf(std::string_view dtype) {
  for (size_t i = 0; i < kRecipes.size(); ++i) {
    if (Keyword(kRecipes[i].name) == Keyword(dtype)) return static_cast<Recipe>(i);
  }
  const bool f8 =
      Keyword(dtype) == "float8" || ParseDType(dtype).value_or(DType::kF32) == DType::kF8;
  return f8 ? Recipe::kFp8 : Recipe::kWide;
}

}  // namespace shardwright
