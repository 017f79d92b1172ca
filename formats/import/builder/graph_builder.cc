#include "formats/import/builder/graph_builder.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"

namespace shardwright {
namespace {

bool IsOpen(int64_t size) { return size < 0; }

v1::Tensor Typed(const Declared& declared) {
  v1::Tensor tensor;
  tensor.set_name(declared.name);
  tensor.set_dtype(DTypeName(declared.type.dtype));
  return tensor;
}

v1::Op ToProto(const OpSource& op) {
  v1::Op proto;
  proto.set_name(op.name);
  proto.set_type(op.type);
  proto.mutable_inputs()->Assign(op.inputs.begin(), op.inputs.end());
  proto.mutable_outputs()->Assign(op.outputs.begin(), op.outputs.end());
  for (const auto& [name, value] : op.attrs) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      SetText(proto, name, *text);
    } else {
      SetNumbers(proto, name, std::get<std::vector<double>>(value));
    }
  }
  return proto;
}

}  // namespace

std::string GraphBuilder::FreshName(const std::string& stem) {
  std::string name = stem;
  while (!uses_of_names_.try_emplace(name, 1).second) {
    name = absl::StrCat(stem, "~", ++uses_of_names_[stem]);
  }
  return name;
}

void GraphBuilder::AddInput(const Declared& input) {
  const Shape& shape = input.type.shape;
  v1::Tensor& tensor = *graph_.add_inputs() = Typed(input);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!IsOpen(shape[d])) {
      tensor.add_shape()->set_number_value(static_cast<double>(shape[d]));
      continue;
    }
    const bool alone = std::count_if(shape.begin() + 1, shape.end(), IsOpen) == 1;
    const bool leads = d == 0;
    tensor.add_shape()->set_string_value(leads ? "batch"
                                               : (alone ? "seq" : SizeName(input.name, d)));
  }
}

absl::Status GraphBuilder::AddParameter(const Declared& parameter, bool trainable) {
  if (std::ranges::any_of(parameter.type.shape, IsOpen)) {
    return BadInput("parameter ", Quote(parameter.name), " has the shape ",
                    FormatShape(parameter.type.shape), ", but only inputs may have open sizes");
  }
  if (Elements(parameter.type.shape) == 0) {
    AddConstant(parameter, std::nullopt);
    return absl::OkStatus();
  }
  v1::Tensor& tensor = *graph_.add_parameters() = Typed(parameter);
  SetShape(tensor, parameter.type.shape);
  tensor.set_trainable(trainable && IsFloat(parameter.type.dtype));
  return absl::OkStatus();
}

void GraphBuilder::AddConstant(const Declared& constant,
                               std::optional<std::vector<double>> values) {
  v1::Tensor& tensor = *graph_.add_constants() = Typed(constant);
  SetShape(tensor, constant.type.shape);
  if (!values || values->size() != Elements(constant.type.shape)) return;
  tensor.mutable_values()->Assign(values->begin(), values->end());
  values_[constant.name] = *std::move(values);
}

std::string GraphBuilder::Step(const std::string& owner, std::string type,
                               std::vector<std::string> inputs, Attributes attrs) {
  std::string name = FreshName(absl::StrCat(owner, "#", type));
  Add({name, std::move(type), std::move(inputs), {name}, std::move(attrs)});
  return name;
}

std::string GraphBuilder::Numbers(const std::string& owner, std::vector<double> values) {
  const Declared constant{FreshName(owner + "#numbers"), {{std::ssize(values)}, DType::kI64}};
  AddConstant(constant, std::move(values));
  return constant.name;
}

std::string GraphBuilder::SizeOf(const std::string& owner, const std::string& tensor, int dim) {
  return Step(owner, "shape", {tensor},
              {{"start", std::vector{1.0 * dim}}, {"end", std::vector{dim + 1.0}}});
}

std::string GraphBuilder::List(const std::string& owner, const std::vector<std::string>& pieces) {
  if (pieces.size() == 1) return pieces[0];
  std::vector<std::string> flat;
  flat.reserve(pieces.size());
  for (const std::string& piece : pieces) {
    flat.push_back(Step(owner, "reshape", {piece}, {{"shape", std::vector{-1.0}}}));
  }
  return Step(owner, "concat", std::move(flat));
}

const std::vector<double>* GraphBuilder::ValuesOf(std::string_view tensor) const {
  const auto found = values_.find(tensor);
  return found == values_.end() ? nullptr : &found->second;
}

void GraphBuilder::SetFromTensors(OpSource& op, const std::string& attribute,
                                  const std::vector<std::string>& pieces) {
  std::vector<double> all;
  for (const std::string& piece : pieces) {
    if (const std::vector<double>* values = ValuesOf(piece)) {
      all.insert(all.end(), values->begin(), values->end());
      continue;
    }
    op.inputs.push_back(List(op.name, pieces));
    absl::StrAppend(
        &std::get<std::string>(op.attrs.try_emplace(kAttributeInputs, "").first->second), " ",
        attribute);
    return;
  }
  op.attrs[attribute] = std::move(all);
}

std::optional<std::vector<std::string>> GraphBuilder::SizesOf(const std::string& owner,
                                                              const Shape& shape,
                                                              const std::vector<Declared>& inputs) {
  const auto open = std::ranges::count_if(shape, IsOpen);
  const auto likeness = [&](const Declared& input) {
    const auto own = std::ranges::count_if(input.type.shape, IsOpen);
    return std::tuple(input.type.shape == shape, own == open, own > open);
  };
  const auto like = std::ranges::max_element(inputs, {}, likeness);
  if (like == inputs.end() || std::ranges::count_if(like->type.shape, IsOpen) < open) {
    return std::nullopt;
  }
  std::vector<std::string> sizes;
  int next = 0;
  for (const int64_t size : shape) {
    while (IsOpen(size) && !IsOpen(like->type.shape[next])) ++next;
    sizes.push_back(IsOpen(size) ? SizeOf(owner, like->name, next++)
                                 : Numbers(owner, {static_cast<double>(size)}));
  }
  return sizes;
}

void GraphBuilder::AddUnruled(OpSource op, const std::vector<Declared>& inputs,
                              const std::vector<Declared>& results) {
  for (const Declared& input : inputs) op.inputs.push_back(input.name);
  for (const Declared& result : results) {
    v1::Tensor tensor = Typed(result);
    op.outputs.push_back(result.name);
    const Shape& shape = result.type.shape;
    if (!shape.empty() && std::ranges::min(shape) < -1) continue;  // Even its rank is open.
    if (std::ranges::none_of(shape, IsOpen)) {
      SetShape(tensor, shape);
    } else if (const auto sizes = SizesOf(op.name, shape, inputs)) {
      SetFromTensors(op, absl::StrCat(kResultShape, op.outputs.size() - 1), *sizes);
    } else {
      continue;
    }
    *graph_.add_results() = std::move(tensor);
  }
  Add(std::move(op));
}

v1::Graph GraphBuilder::Finish(const std::vector<std::string>& outputs) && {
  absl::flat_hash_set<std::string> needed(outputs.begin(), outputs.end());
  const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
  for (auto op = ops_.rbegin(); op != ops_.rend(); ++op) {
    if (std::ranges::none_of(op->outputs, is_needed)) continue;
    // The number of a split's results is part of its meaning.
    while (!is_needed(op->outputs.back()) && !absl::EndsWithIgnoreCase(op->type, "split")) {
      op->outputs.pop_back();
    }
    needed.insert(op->inputs.begin(), op->inputs.end());
    *graph_.add_ops() = ToProto(*op);
  }
  std::reverse(graph_.mutable_ops()->pointer_begin(), graph_.mutable_ops()->pointer_end());
  for (auto* tensors :
       {graph_.mutable_inputs(), graph_.mutable_parameters(), graph_.mutable_constants()}) {
    google::protobuf::erase_if(*tensors, [&](const v1::Tensor& t) { return !is_needed(t.name()); });
  }
  graph_.mutable_outputs()->Assign(outputs.begin(), outputs.end());
  return std::move(graph_);
}

}  // namespace shardwright
