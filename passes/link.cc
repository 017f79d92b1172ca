#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/limits.h"
#include "base/status.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

class Linker {
 public:
  Linker(const GraphSource& source, const Dimensions& dims, bool inference, Caveats& caveats)
      : source_(source),
        dims_(dims),
        other_outputs_(inference && !source.inference_outputs.empty()),
        caveats_(caveats) {}

  absl::StatusOr<Graph> Run() && {
    graph_.name = source_.name;
    graph_.holds_backward = source_.holds_backward;
    graph_.plain_parameters = source_.plain_parameters;
    graph_.outputs_like_inputs = source_.outputs_like_inputs;
    SW_RETURN_IF_ERROR(Declare(source_.inputs, Role::kInput, "input"));
    SW_RETURN_IF_ERROR(Declare(source_.parameters, Role::kParameter, "parameter"));
    SW_RETURN_IF_ERROR(Declare(source_.constants, Role::kConstant, "constant"));
    SW_RETURN_IF_ERROR(AddOps());
    SW_RETURN_IF_ERROR(AddOutputs());
    TypeDeclaredResults();
    MarkBatchedInputs();
    SW_RETURN_IF_ERROR(SortOps(graph_));
    if (const std::vector<std::string> dead = DropDeadOps(graph_);
        !dead.empty() && !other_outputs_) {
      caveats_.push_back({.kind = Caveat::kDeadOperators, .names = dead});
    }
    return std::move(graph_);
  }

 private:
  absl::StatusOr<TensorId> NewTensor(const std::string& name, Role role) {
    if (name.empty()) return BadInput("a tensor has no name");
    const auto id = static_cast<TensorId>(graph_.tensors.size());
    if (!ids_.emplace(name, id).second) {
      return BadInput("duplicate tensor ", Quote(name), ": each tensor is defined once");
    }
    graph_.tensors.push_back({.name = name, .role = role});
    return id;
  }

  absl::StatusOr<TensorId> Find(const std::string& name) const {
    if (const auto found = ids_.find(name); found != ids_.end()) return found->second;
    std::vector<std::string> known;
    known.reserve(graph_.tensors.size());
    for (const Tensor& tensor : graph_.tensors) known.push_back(tensor.name);
    return BadInput("missing tensor ", Quote(name),
                    ": it is no input, parameter, constant or operator's output",
                    Suggestion(name, known));
  }

  absl::Status Declare(const std::vector<TensorSource>& tensors, Role role, std::string_view kind) {
    std::vector<std::string> untyped;
    for (const TensorSource& given : tensors) {
      const std::string place = absl::StrCat(kind, " ", Quote(given.name));
      SW_RETURN_IF_ERROR(At(kind, NewTensor(given.name, role).status()));
      Tensor& tensor = graph_.tensors.back();
      SW_ASSIGN_OR_RETURN(tensor.type.shape, At(place, dims_.Evaluate(given.shape)));
      const int64_t elements = Elements(tensor.type.shape);
      if (elements == 0 && role != Role::kConstant) {
        return BadInput(place, ": shape ", FormatShape(tensor.type.shape), " has a size of 0");
      }
      if (!given.dtype) untyped.push_back(given.name);
      tensor.type.dtype = given.dtype.value_or(DType::kF32);
      tensor.typed = true;
      tensor.trainable = role == Role::kParameter && given.trainable;
      if (role == Role::kParameter && given.frozen) tensor.Freeze();
      if (role != Role::kConstant) continue;
      tensor.values = elements == 0 ? std::vector<double>{} : given.values;
      if (tensor.values && tensor.values->size() != elements) {
        return BadInput(place, " has ", tensor.values->size(), " values, but its shape needs ",
                        elements);
      }
    }
    if (!untyped.empty()) caveats_.push_back({.kind = Caveat::kAssumedF32, .names = untyped});
    return absl::OkStatus();
  }

  absl::Status AddOps() {
    absl::flat_hash_set<std::string> names;
    for (const OpSource& given : source_.ops) {
      if (!given.name.empty() && !names.insert(given.name).second) {
        return BadInput("duplicate operator name ", Quote(given.name));
      }
    }
    for (const OpSource& given : source_.ops) {
      Op op{.name = given.name, .type = given.type, .attrs = given.attrs};
      if (op.name.empty()) {
        op.name = absl::StrCat(given.type, "_", graph_.ops.size());
        while (!names.insert(op.name).second) op.name += "_";
      }
      if (op.type.empty()) return BadInput("operator ", Quote(op.name), " has no type");
      if (given.outputs.empty()) return BadInput("operator ", Quote(op.name), " has no outputs");
      for (const std::string& name : given.outputs) {
        const absl::StatusOr<TensorId> id = NewTensor(name, Role::kResult);
        if (!id.ok()) return At("operator " + Quote(op.name), id.status());
        op.outputs.push_back(*id);
      }
      graph_.ops.push_back(std::move(op));
    }
    for (OpId op = 0; op < graph_.ops.size(); ++op) {
      for (const std::string& name : source_.ops[op].inputs) {
        const absl::StatusOr<TensorId> id = name.empty() ? kNone : Find(name);
        if (!id.ok()) return At("operator " + Quote(graph_.ops[op].name), id.status());
        graph_.ops[op].inputs.push_back(*id);
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddOutputs() {
    if (source_.outputs.empty()) {
      return BadInput("the graph has no outputs; list them in 'outputs'");
    }
    absl::flat_hash_set<TensorId> listed;
    const auto add = [&](const std::string& name) -> absl::StatusOr<TensorId> {
      SW_ASSIGN_OR_RETURN(const TensorId id, Find(name));
      if (listed.insert(id).second) graph_.outputs.push_back(id);
      return id;
    };
    for (const std::string& name : other_outputs_ ? source_.inference_outputs : source_.outputs) {
      SW_RETURN_IF_ERROR(At("outputs", add(name).status()));
    }
    for (const TensorSource& parameter : source_.parameters) {
      if (parameter.updated_by.empty()) continue;
      SW_ASSIGN_OR_RETURN(graph_.tensors[ids_[parameter.name]].updated_by,
                          At("parameter " + Quote(parameter.name), add(parameter.updated_by)));
    }
    return absl::OkStatus();
  }

  // A declaration matters only to an unknown operator, so one that cannot be used is no error here.
  void TypeDeclaredResults() {
    for (const TensorSource& given : source_.results) {
      const auto id = ids_.find(given.name);
      const absl::StatusOr<Shape> shape = dims_.Evaluate(given.shape);
      if (id == ids_.end() || graph_.tensors[id->second].typed || !shape.ok()) continue;
      graph_.tensors[id->second].type = {*shape, given.dtype.value_or(DType::kF32)};
      graph_.tensors[id->second].typed = true;
    }
  }

  // With a fixed batch, it is taken to be the first dimension of the first input.
  void MarkBatchedInputs() {
    int64_t fixed = 0;
    for (TensorId id = 0; id < source_.inputs.size(); ++id) {
      Tensor& input = graph_.tensors[id];
      if (input.type.shape.empty()) continue;
      if (fixed == 0) fixed = input.type.shape[0];
      const std::vector<std::string>& sizes = source_.inputs[id].shape;
      const auto named = std::ranges::find(sizes, dims_.batch_name());
      if (named != sizes.end()) input.batch_dim = static_cast<int>(named - sizes.begin());
      if (dims_.batch_name().empty() && input.type.shape[0] == fixed) input.batch_dim = 0;
    }
  }

  const GraphSource& source_;
  const Dimensions& dims_;
  bool other_outputs_;
  Caveats& caveats_;
  Graph graph_;
  absl::flat_hash_map<std::string, TensorId> ids_;
};

}  // namespace

absl::StatusOr<Graph> LinkGraph(const GraphSource& source, const Dimensions& dims, bool inference,
                                Caveats& caveats) {
  if (source.ops.size() > kMaxOperators) {
    return BadInput("the graph has ", source.ops.size(), " operators; the limit is ",
                    FormatCount(kMaxOperators));
  }
  return Linker(source, dims, inference, caveats).Run();
}

}  // namespace shardwright
