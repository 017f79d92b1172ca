// Builds a Graph message from another framework's program, in which an operator may take several of
// ours, sizes may be left open, and much is of no use to the outputs.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/source.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright {

// Small constants keep their values, for shape arithmetic.
inline constexpr int64_t kMostKeptValues = 64;

// A tensor as a file declares it. A negative size is open.
struct Declared {
  std::string name;
  TensorType type;
};

class GraphBuilder {
 public:
  // `stem`, or if an earlier call has returned that, `stem` with a number.
  std::string FreshName(const std::string& stem);

  // A leading open size is named "batch". One other is "seq"; several have the tensor's name.
  void AddInput(const Declared& input);
  absl::Status AddParameter(const Declared& parameter, bool trainable);
  void AddConstant(const Declared& constant, std::optional<std::vector<double>> values);
  void Add(OpSource op) { ops_.push_back(std::move(op)); }

  // These serve the operator `owner`, and are named after it with a '#'. Each returns its result.
  std::string Step(const std::string& owner, std::string type, std::vector<std::string> inputs,
                   Attributes attrs = {});
  std::string Numbers(const std::string& owner, std::vector<double> values);
  std::string SizeOf(const std::string& owner, const std::string& tensor, int dim);
  std::string List(const std::string& owner, const std::vector<std::string>& pieces);

  // Null unless the tensor is a constant with values.
  const std::vector<double>* ValuesOf(std::string_view tensor) const;

  // The elements of `pieces` become an attribute. The operator must have its other inputs already.
  void SetFromTensors(OpSource& op, const std::string& attribute,
                      const std::vector<std::string>& pieces);

  // Adds an operator that has no rule to give its results. Their open sizes are taken to be those
  // of the most similar input.
  void AddUnruled(OpSource op, const std::vector<Declared>& inputs,
                  const std::vector<Declared>& results);

  v1::Graph& graph() { return graph_; }

  // Without the operators, results and tensors that the outputs do not need.
  v1::Graph Finish(const std::vector<std::string>& outputs) &&;

 private:
  std::optional<std::vector<std::string>> SizesOf(const std::string& owner, const Shape& shape,
                                                  const std::vector<Declared>& inputs);

  v1::Graph graph_;
  std::vector<OpSource> ops_;
  absl::flat_hash_map<std::string, int> uses_of_names_;
  absl::flat_hash_map<std::string, std::vector<double>> values_;
};

}  // namespace shardwright
