// Operators that pick elements by indices known only at run time.
#include <cmath>

#include "ops_info/families/families.h"

namespace shardwright {
namespace {

void LooksUp(Traits& traits) {
  MovesData(traits);
  traits.sparse_input = 0;
}

// An element of input 1, as a place on an axis of input 0. A negative one counts from the end.
int64_t PlaceOn(OpBuilder& op, int64_t axis, const Index& at) {
  const int64_t place = SaturatingCast(op.At(1, at));
  return place < 0 ? place + op.shape(0)[axis] : place;
}

// Paddle's first operators on indices take them in a column, which the result lacks.
Dims WithoutColumn(OpBuilder& op, int input) {
  Dims dims = op.Input(input);
  if (dims.size() > 1 && op.Size(dims.back()) == 1) dims.pop_back();
  return dims;
}

// With the table split, each rank looks up the rows that it has and gives zeros for the others.
absl::Status GatherOn(OpBuilder& op, int axis, bool column = false) {
  SW_RETURN_IF_ERROR(op.NeedIndices(1));
  Dims dims = op.Input(0);
  const Dims indices = column ? WithoutColumn(op, 1) : op.Input(1);
  op.Set(dims[axis], FactorKind::kSummed);
  dims.insert(dims.erase(dims.begin() + axis), indices.begin(), indices.end());
  LooksUp(op.traits());
  if (column) return Yield(op, dims);
  op.Fold([&op, axis](Index at) {
    const auto first = at.begin() + axis;
    const int64_t row = PlaceOn(op, axis, Index(first, first + op.rank(1)));
    at.insert(at.erase(first, first + op.rank(1)), row);
    return op.At(0, at);
  });
  return Yield(op, dims);
}

absl::Status Gather(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  return GatherOn(op, axis, op.framework() == Framework::kPaddle && op.rank(1) == 2);
}

absl::Status Embedding(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 1));
  op.IgnoreAttributes();
  if (IsFloat(op.dtype(0)) || !IsFloat(op.dtype(1))) return GatherOn(op, 0);
  // The indices come first, as in Paddle.
  SW_RETURN_IF_ERROR(op.NeedRank(1, 2, 2));
  Dims dims = op.Input(0);
  const Dims table = op.Input(1);
  op.Set(table[0], FactorKind::kSummed);
  dims.push_back(table[1]);
  MovesData(op.traits());
  op.traits().sparse_input = 1;
  op.Output(dims, op.dtype(1));
  return absl::OkStatus();
}

// `input` shares with `dims` those dimensions, other than `axis`, that are of equal size.
absl::Status BindAlike(OpBuilder& op, Dims dims, int axis, int input) {
  for (int d = 0; d < dims.size(); ++d) {
    if (d == axis || op.Size(dims[d]) != op.shape(input)[d]) {
      if (d != axis) op.Set(dims[d], FactorKind::kWhole);
      dims[d] = op.Whole(op.shape(input)[d]);
    }
  }
  return op.Bind(input, dims);
}

absl::Status GatherElements(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  SW_RETURN_IF_ERROR(op.NeedIndices(1));
  const Dims dims = op.Input(1);
  SW_RETURN_IF_ERROR(BindAlike(op, dims, axis, 0));
  LooksUp(op.traits());
  op.Fold([&op, axis](Index at) {
    at[axis] = PlaceOn(op, axis, at);
    return op.At(0, at);
  });
  return Yield(op, dims);
}

absl::Status GatherNd(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(1, 1));
  SW_RETURN_IF_ERROR(op.NeedIndices(1));
  const int64_t batch = op.Int("batch_dims", 0);
  const int64_t depth = op.shape(1).back();
  if (batch < 0 || batch >= op.rank(1) || batch + depth > op.rank(0)) {
    return BadInput("indices of shape ", FormatShape(op.shape(1)), " with batch_dims=", batch,
                    " do not suit data of shape ", FormatShape(op.shape(0)));
  }
  Dims dims = op.Input(1);
  dims.pop_back();
  Dims data = op.NewDims(op.shape(0));
  std::copy_n(dims.begin(), batch, data.begin());
  SW_RETURN_IF_ERROR(op.Bind(0, data));
  dims.insert(dims.end(), data.begin() + batch + depth, data.end());
  LooksUp(op.traits());
  op.Fold([&op, batch, depth](const Index& at) {
    Index list(at.begin(), at.begin() + op.rank(1) - 1);
    Index from(at.begin(), at.begin() + batch);
    for (list.push_back(0); list.back() < depth; ++list.back()) {
      from.push_back(PlaceOn(op, batch + list.back(), list));
    }
    from.insert(from.end(), at.begin() + op.rank(1) - 1, at.end());
    return op.At(0, from);
  });
  return Yield(op, dims);
}

// ONNX's updates replace what was there, unless a reduction is named.
bool Replaces(OpBuilder& op) {
  return op.framework() == Framework::kOnnx && op.Text("reduction", "none") == "none" &&
         Elements(op.shape(1)) > 0;
}

absl::Status ScatterElements(OpBuilder& op) {
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(0, op.rank(0)));
  const Dims dims = op.Input(0);
  op.Set(dims[axis], FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  SW_RETURN_IF_ERROR(op.NeedRank(2, op.rank(0), op.rank(0)));
  // Updates that are added to zeros, as a histogram's are, can be split among partial sums.
  const bool sums = op.Int("adds_to_zeros", 0) != 0;
  Dims updates = dims;
  if (sums) updates[axis] = op.NewDim(op.shape(1)[axis], FactorKind::kSummed);
  for (const int input : {1, 2}) {
    SW_RETURN_IF_ERROR(sums ? op.Bind(input, updates) : BindAlike(op, dims, axis, input));
  }
  op.IgnoreAttributes();
  op.traits().saves = Saves::kSelectors;
  if (!Replaces(op)) return Yield(op, dims);
  op.Fold([&op, axis](const Index& at) {
    double value = op.At(0, at);
    Index update(op.rank(1));
    do {
      Index to = update;
      to[axis] = PlaceOn(op, axis, update);
      if (to == at) value = op.At(2, update);
    } while (Advance(update, op.shape(1)));
    return value;
  });
  return Yield(op, dims);
}

absl::Status ScatterNd(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(1, 1));
  const int64_t depth = op.shape(1).back();
  if (depth > op.rank(0)) return BadInput("its indices are longer than the rank of its data");
  const Dims dims = op.Input(0);
  for (int d = 0; d < depth; ++d) op.Set(dims[d], FactorKind::kWhole);
  Dims updates = op.Input(1, FactorKind::kWhole);
  updates.pop_back();
  updates.insert(updates.end(), dims.begin() + depth, dims.end());
  SW_RETURN_IF_ERROR(op.Bind(2, updates));
  op.IgnoreAttributes();
  op.traits().saves = Saves::kSelectors;
  if (!Replaces(op)) return Yield(op, dims);
  op.Fold([&op, depth](const Index& at) {
    double value = op.At(0, at);
    const Shape lists(op.shape(1).begin(), op.shape(1).end() - 1);
    Index list(lists.size());
    do {
      Index place = list;
      place.push_back(0);
      while (place.back() < depth && PlaceOn(op, place.back(), place) == at[place.back()]) {
        ++place.back();
      }
      if (place.back() < depth) continue;
      place.insert(place.erase(place.end() - 1), at.begin() + depth, at.end());
      value = op.At(2, place);
    } while (Advance(list, lists));
    return value;
  });
  return Yield(op, dims);
}

// Where the values [..., m] would go among the sorted boundaries, [n] or [..., n].
absl::Status SearchSorted(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 1));
  const Dims dims = op.Input(1);
  if (op.rank(0) > 1) {
    SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
    Dims boundaries = dims;
    boundaries.back() = op.Whole(op.shape(0).back());
    SW_RETURN_IF_ERROR(op.Bind(0, boundaries));
  }
  for (const int input : {0, 1}) op.NoGradient(input);
  op.traits() = {.saves = Saves::kNothing,
                 .flops_per_element = std::log2(static_cast<double>(op.shape(0).back()) + 1)};
  op.Output(dims, DType::kI64);
  return absl::OkStatus();
}

// Writes the second input into a cache, along `axis`, from a place that each sample may name.
absl::Status UpdateCache(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  SW_RETURN_IF_ERROR(op.NeedRank(1, op.rank(0), op.rank(0)));
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-2, op.rank(0)));
  if (axis == 0) return BadInput("axis 0 is the batch; use a later one");
  const Dims dims = op.Input(0);
  op.Set(dims[axis], FactorKind::kWhole);
  Dims update = dims;
  update[axis] = op.Whole(op.shape(1)[axis]);
  SW_RETURN_IF_ERROR(op.Bind(1, update));
  SW_RETURN_IF_ERROR(BindIfGiven(op, 2, {dims[0]}));
  MovesData(op.traits());
  return Yield(op, dims);
}

// Reverses the start of each sequence, whose length the second input gives.
absl::Status ReverseSequence(OpBuilder& op) {
  SW_RETURN_IF_ERROR(op.NeedRank(0, 2));
  SW_RETURN_IF_ERROR(op.NeedIndices(1));
  SW_ASSIGN_OR_RETURN(const int batch, ResolveAxis(op.Int("batch_axis", 1), op.rank(0)));
  SW_ASSIGN_OR_RETURN(const int time, ResolveAxis(op.Int("time_axis", 0), op.rank(0)));
  const Dims dims = op.Input(0);
  op.Set(dims[time], FactorKind::kWhole);
  SW_RETURN_IF_ERROR(op.Bind(1, {dims[batch]}));
  MovesData(op.traits());
  return Yield(op, dims);
}

absl::Status ColumnEmbedding(OpBuilder& op) {
  const int table = IsFloat(op.dtype(0)) ? 0 : 1;
  SW_RETURN_IF_ERROR(op.NeedRank(table, 2, 2));
  SW_RETURN_IF_ERROR(op.NeedIndices(1 - table));
  const Dims rows = op.Input(table);
  Dims dims = WithoutColumn(op, 1 - table);
  op.Set(rows[0], FactorKind::kSummed);
  dims.push_back(rows[1]);
  op.IgnoreAttributes();
  MovesData(op.traits());
  op.traits().sparse_input = table;
  op.Output(dims, op.dtype(table));
  return absl::OkStatus();
}

absl::Status OneHotOf(OpBuilder& op, Dims dims) {
  if (op.framework() != Framework::kOnnx) SW_RETURN_IF_ERROR(op.NeedIndices(0));  // ONNX casts.
  op.NoGradient(0);
  const int64_t depth = op.Int("depth", 0);
  if (depth < 1) return BadInput("it needs the attribute 'depth', of 1 or more");
  SW_ASSIGN_OR_RETURN(const int axis, op.Axis(-1, static_cast<int>(dims.size()) + 1));
  dims.insert(dims.begin() + axis, op.Whole(depth));
  SW_ASSIGN_OR_RETURN(const DType dtype, op.Type("dtype", DType::kF32));
  op.Output(dims, dtype);
  return absl::OkStatus();
}

absl::Status OneHot(OpBuilder& op) { return OneHotOf(op, op.Input(0)); }
absl::Status ColumnOneHot(OpBuilder& op) { return OneHotOf(op, WithoutColumn(op, 0)); }

}  // namespace

std::vector<OperatorInfo> IndexingOperators() {
  return {
      {"embedding",
       "aten:embedding paddle:lookup_table_v2 paddle:c_embedding mindspore:Embedding",
       2,
       2,
       {},
       Embedding},
      {"gather",
       "onnx:Gather aten:index_select paddle:gather mindspore:Gather",
       2,
       2,
       {"axis"},
       Gather},
      {"gather_elements",
       "onnx:GatherElements aten:gather paddle:take_along_axis mindspore:GatherD",
       2,
       2,
       {},
       GatherElements},
      {"search_sorted", "", 2, 2, {}, SearchSorted},
      {"column_embedding", "paddle:lookup_table", 2, 2, {}, ColumnEmbedding},
      {"column_one_hot", "paddle:one_hot", 1, 1, {"depth"}, ColumnOneHot},
      {"one_hot",
       "onnx:OneHot paddle:one_hot_v2 mindspore:OneHot",
       1,
       1,
       {"depth", "dtype_of"},
       OneHot},
      {"gather_nd", "onnx:GatherND paddle:gather_nd mindspore:GatherNd", 2, 2, {}, GatherNd},
      {"scatter_elements",
       "onnx:ScatterElements onnx:Scatter aten:scatter",
       3,
       3,
       {},
       ScatterElements},
      {"scatter_nd", "onnx:ScatterND", 3, 3, {}, ScatterNd},
      {"update_cache", "onnx:TensorScatter", 2, 3, {}, UpdateCache},
      {"reverse_sequence", "onnx:ReverseSequence", 2, 2, {}, ReverseSequence},
  };
}

}  // namespace shardwright
