#include "ops_info/operator_info.h"

#include <glog/logging.h>

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "ops_info/families/families.h"
#include "ops_info/gradient.h"

namespace shardwright {
namespace {

using NameIndex = absl::flat_hash_map<std::string, std::vector<const OperatorInfo*>>;

// In the order of Framework, after kNative.
constexpr std::string_view kPrefixes[] = {"onnx:", "aten:", "paddle:", "mindspore:"};

std::string KeyOf(std::string_view type) {
  std::string key = Keyword(type);
  // PyTorch prints aten::mm, or aten.mm.default with the overload.
  std::string_view rest = key;
  const bool aten = absl::ConsumePrefix(&rest, "aten::") || absl::ConsumePrefix(&rest, "aten.") ||
                    absl::ConsumePrefix(&rest, "aten:");
  return aten ? absl::StrCat("aten:", rest.substr(0, rest.find('.'))) : key;
}

std::vector<OperatorInfo> CollectOperators() {
  std::vector<OperatorInfo> all;
  for (const auto family :
       {AttentionOperators, ContractionOperators, GeneratorOperators, IndexingOperators,
        LossOperators, NormalizationOperators, PointwiseOperators, ProgramOperators,
        QuantizationOperators, RecurrentOperators, ReductionOperators, ResamplingOperators,
        ScanOperators, SequenceOperators, SlicingOperators, SpectralOperators, ViewOperators,
        WindowOperators}) {
    std::ranges::move(family(), std::back_inserter(all));
  }
  std::ranges::move(GradientOperators(all), std::back_inserter(all));
  std::ranges::sort(all, {}, &OperatorInfo::name);
  return all;
}

NameIndex IndexNames() {
  NameIndex index;
  const auto claim = [&](std::string_view name, const OperatorInfo& info) {
    CHECK(index.emplace(Keyword(name), std::vector{&info}).first->second[0] == &info)
        << name << " is taken";
  };
  for (const OperatorInfo& info : AllOperators()) {
    claim(info.name, info);
    for (const std::string& alias : info.Aliases()) claim(alias, info);
  }
  // Where frameworks disagree on a bare name, our own meaning wins, and then the first of these.
  for (const std::string_view framework : kPrefixes) {
    for (const OperatorInfo& info : AllOperators()) {
      for (const std::string& alias : info.Aliases()) {
        if (alias.starts_with(framework)) {
          index[Keyword(alias.substr(framework.size()))].push_back(&info);
        }
      }
    }
  }
  return index;
}

// Only a bias's rule has a form with the channels last. The readers of programs transpose others.
absl::Status CheckChannelsFirst(const OperatorInfo& info, const Attributes& attrs) {
  for (const auto& [name, value] : attrs) {
    const auto* text = std::get_if<std::string>(&value);
    if (text == nullptr || info.name == "bias_add") continue;
    const std::string key = Keyword(name);
    const std::string order = Keyword(*text);
    if ((key == "dataformat" || key == "datalayout" || key == "format") && order.size() > 2 &&
        order.starts_with('n') && order.ends_with('c') && !order.starts_with("nc")) {
      return BadInput("attribute ", Quote(name), " is ", Quote(*text),
                      ", but its rule needs the channels second; transpose its input");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> OperatorInfo::Aliases() const {
  return absl::StrSplit(aliases, ' ', absl::SkipEmpty());
}

Framework OperatorInfo::FrameworkOf(std::string_view type) const {
  const std::string key = KeyOf(type);
  if (key == Keyword(name)) return Framework::kNative;
  const std::string own = Keyword(absl::StrReplaceAll(absl::StrCat(aliases, " "), {{" ", ","}}));
  for (size_t i = 0; i < std::size(kPrefixes); ++i) {
    if (key.starts_with(kPrefixes[i]) ||
        absl::StrContains(own, absl::StrCat(kPrefixes[i], key, ","))) {
      return static_cast<Framework>(i + 1);
    }
  }
  return Framework::kNative;
}

const std::vector<OperatorInfo>& AllOperators() {
  static const absl::NoDestructor<std::vector<OperatorInfo>> kAll(CollectOperators());
  return *kAll;
}

const OperatorInfo* FindOperator(std::string_view type, size_t input_count) {
  static const absl::NoDestructor<NameIndex> kIndex(IndexNames());
  const auto found = kIndex->find(KeyOf(type));
  if (found == kIndex->end()) return nullptr;
  for (const OperatorInfo* info : found->second) {
    if (input_count != 1 || info->max_inputs != kAnyCount) return info;
  }
  return found->second[0];
}

std::string KnownTypesHint(std::string_view type) {
  std::vector<std::string> known;
  for (const OperatorInfo& info : AllOperators()) known.emplace_back(info.name);
  return "; `shardwright ops` lists the types" + Suggestion(type, known);
}

absl::StatusOr<OpBuilder::Result> Describe(const OperatorInfo& info, const Attributes& attrs,
                                           std::vector<const Tensor*> inputs, Usage usage) {
  if (inputs.size() < info.min_inputs || inputs.size() > info.max_inputs) {
    return BadInput("it has ", inputs.size(), " inputs, but takes ", info.min_inputs,
                    info.max_inputs == info.min_inputs ? ""
                    : info.max_inputs == kAnyCount     ? " or more"
                                                       : absl::StrCat(" to ", info.max_inputs));
  }
  if (!info.gradient_of.empty()) {
    const TensorType& incoming = inputs.back()->type;
    inputs.pop_back();
    const int results = std::exchange(usage.output_count, 1);
    const OperatorInfo& forward = *FindOperator(info.gradient_of, inputs.size());
    SW_ASSIGN_OR_RETURN(OpBuilder::Result result,
                        Describe(forward, attrs, std::move(inputs), std::move(usage)));
    SW_ASSIGN_OR_RETURN(result.rule, GradientRule(result.rule, incoming, results));
    result.values.clear();
    return result;
  }
  SW_RETURN_IF_ERROR(CheckChannelsFirst(info, attrs));
  OpBuilder op(attrs, std::move(inputs), std::move(usage));
  SW_RETURN_IF_ERROR(info.describe(op));
  return std::move(op).Finish();
}

Rule OpaqueRule(const std::vector<TensorType>& inputs, const std::vector<TensorType>& outputs) {
  Rule rule{.input_count = static_cast<int>(inputs.size())};
  for (const TensorType& type : inputs) {
    rule.operands.push_back({.type = type, .differentiable = IsFloat(type.dtype)});
  }
  for (const TensorType& type : outputs) rule.operands.push_back({.type = type});
  return rule;
}

}  // namespace shardwright
