// What an operator's description is written against. The description names the dimensions of the
// inputs and builds each result from them; the builder checks sizes, and derives the results'
// shapes and the factor rule from the same statements, so that the two cannot disagree.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "base/status.h"
#include "graph/graph.h"
#include "ops_info/rule.h"

namespace shardwright {

// A dimension is a product of factors, outermost first.
using Dim = absl::InlinedVector<int, 2>;
using Dims = std::vector<Dim>;

Dim Join(Dim outer, const Dim& inner);

// The coordinates of one element.
using Index = Shape;

// Whose defaults and conventions an operator's attributes follow.
enum class Framework : uint8_t { kNative, kOnnx, kAten, kPaddle, kMindSpore };

struct Usage {
  int output_count = 1;  // 0 asks a gradient operator for all that it has.
  bool training = true;
  Framework framework = Framework::kNative;
  std::vector<TensorType> declared;  // The results' types, if the graph declares them all.
};

class OpBuilder {
 public:
  OpBuilder(const Attributes& attrs, std::vector<const Tensor*> inputs, Usage usage);

  int input_count() const { return static_cast<int>(inputs_.size()); }
  int output_count() const { return usage_.output_count; }
  bool training() const { return usage_.training; }
  Framework framework() const { return usage_.framework; }
  const std::vector<TensorType>& declared() const { return usage_.declared; }
  const Shape& shape(int input) const { return inputs_[input]->type.shape; }
  int rank(int input) const { return static_cast<int>(shape(input).size()); }
  DType dtype(int input) const { return inputs_[input]->type.dtype; }
  absl::Status NeedRank(int input, int least, int most = kMaxRank) const;
  absl::Status NeedIndices(int input) const;

  // Attributes, under their ONNX names or another framework's. One of the wrong kind gives the
  // fallback here, and fails Finish().
  bool Has(std::string_view name) { return Find(name) != nullptr; }
  std::vector<double> Numbers(std::string_view name);
  std::vector<int64_t> Ints(std::string_view name, std::vector<int64_t> fallback = {});
  int64_t Int(std::string_view name, int64_t fallback);
  absl::StatusOr<DType> Type(std::string_view name, DType fallback);   // Or Paddle's number for it.
  std::string Text(std::string_view name, std::string_view fallback);  // As a Keyword().
  absl::StatusOr<int> Axis(int64_t fallback, int rank);                // The attribute `axis`.
  absl::StatusOr<std::vector<int>> Axes(int rank);  // `axes` or `axis`; empty if absent.
  void IgnoreAttributes() { ignore_attributes_ = true; }

  Dim NewDim(int64_t size, FactorKind kind = FactorKind::kFree);
  Dim Whole(int64_t size) { return NewDim(size, FactorKind::kWhole); }
  Dims NewDims(const Shape& shape, FactorKind kind = FactorKind::kFree);
  int64_t Size(const Dim& dim) const;
  void Set(const Dim& dim, FactorKind kind);
  void Set(const Dim& dim, GemmRole role);

  // Gives an input new dimensions of its own, and returns them.
  Dims Input(int input, FactorKind kind = FactorKind::kFree);
  // States that an input has `dims`. Inputs that are never mentioned cannot be split.
  absl::Status Bind(int input, const Dims& dims);
  // Like Bind, but the input may lack leading dimensions, and have size 1 in any.
  absl::Status Broadcast(int input, const Dims& dims);
  // New dimensions for the shape that `shapes` broadcast to.
  absl::StatusOr<Dims> BroadcastDims(const std::vector<Shape>& shapes);
  void NoGradient(int input) { differentiable_[input] = false; }

  // Adds the next result. Results past those that the graph asks for are dropped.
  void Output(const Dims& dims, DType dtype);
  Traits& traits() { return rule_.traits; }

  // Gives the first result's elements, for shape arithmetic. `element` may read inputs with At().
  // It is called only if the result is small and, unless `from_shapes`, all inputs have values.
  void Fold(std::function<double(const Index&)> element, bool from_shapes = false);
  // The same for every result, of an operator that has several.
  void FoldEach(std::function<double(int result, const Index&)> element);
  bool HasValues(int input) const { return inputs_[input]->values.has_value(); }
  // An input's element, with broadcasting. An index out of range fails Finish().
  double At(int input, const Index& index);
  const std::vector<double>& Values(int input) const { return *inputs_[input]->values; }

  struct Result {
    Rule rule;
    std::vector<std::vector<double>> values;  // By result, if they were folded into constants.
    std::vector<std::string> unread_attributes;
  };
  absl::StatusOr<Result> Finish() &&;

 private:
  const Attribute* Find(std::string_view name);
  absl::Status Mismatch(int input, const Dims& dims) const;
  void PlaceFactors();
  std::vector<double> Evaluate(int result);

  const Attributes& attrs_;
  std::vector<const Tensor*> inputs_;
  Usage usage_;
  absl::Status error_;
  absl::flat_hash_set<std::string_view> read_;
  bool ignore_attributes_ = false;
  Rule rule_;
  std::vector<Dims> operand_dims_;
  std::vector<DType> output_dtypes_;
  std::vector<bool> differentiable_;
  std::function<double(int result, const Index&)> element_;
  bool from_shapes_ = false;
  bool folds_each_ = false;
};

// Counts a negative axis from the end.
absl::StatusOr<int> ResolveAxis(int64_t axis, int rank);

// The position of `index` in row-major order.
int64_t Offset(const Index& index, const Shape& shape);

// Steps `index` through `shape` in row-major order. False once it has wrapped round.
bool Advance(Index& index, const Shape& shape);

}  // namespace shardwright
