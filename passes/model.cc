#include "passes/model.h"

#include <algorithm>

#include "ops_info/work.h"

namespace shardwright {
namespace {

template <typename Predicate>
int64_t CountElements(const Graph& graph, Predicate counts) {
  int64_t count = 0;
  for (const Tensor& tensor : graph.tensors) {
    if (std::invoke(counts, tensor)) count = SaturatingSum(count, Elements(tensor.type.shape));
  }
  return count;
}

}  // namespace

std::optional<Layout> Model::TranslateLayout(const Layout& layout, TensorId from, TensorId to,
                                             const Mesh& mesh) const {
  const Shape& shape = graph.tensors[from].type.shape;
  if (from == to) return Normalize(layout, shape, mesh);
  Layout own = layout;
  Layout translated = layout;
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    if (!layout[axis].split()) continue;
    const auto found = std::ranges::find_if(
        parts[from], [&](const TensorPart& p) { return p.part.StartsWith(layout[axis].part); });
    if (found == parts[from].end()) return std::nullopt;
    own[axis].part = found->part;
    translated[axis].part = parts[to][found - parts[from].begin()].part;
  }
  if (Normalize(own, shape, mesh) != Normalize(layout, shape, mesh)) return std::nullopt;
  return Normalize(translated, graph.tensors[to].type.shape, mesh);
}

int64_t Model::Batch() const {
  const auto input = std::ranges::find_if(graph.tensors, &Tensor::batched);
  return input == graph.tensors.end() ? 1
                                      : std::max<int64_t>(input->type.shape[input->batch_dim], 1);
}

int Model::LayerCount() const {
  return static_cast<int>(std::ranges::count_if(blocks, &Block::layer));
}

int64_t Model::ParameterCount() const { return CountElements(graph, &Tensor::weight); }

int64_t Model::TrainedParameterCount() const { return CountElements(graph, &Tensor::trainable); }

double Model::ForwardMatmulFlops() const {
  double flops = 0;
  for (OpId op = 0; op < op_count(); ++op) flops += MatmulFlops(rule(op));
  return flops;
}

}  // namespace shardwright
