// Writes a model's graph, with the names of its modules.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/import/huggingface/import.h"
#include "shardwright/v1/graph.pb.h"

namespace shardwright::huggingface {

using Value = std::string;  // A tensor's name.
using Sizes = std::vector<int64_t>;
using Symbols = std::vector<std::string>;  // Sizes that may be names.

// It saturates.
int64_t Product(const Sizes& sizes);

struct Attribute {
  Attribute(std::string_view name, double number) : name(name), numbers({number}) {}
  Attribute(std::string_view name, int64_t number) : Attribute(name, Sizes{number}) {}
  Attribute(std::string_view name, int number) : Attribute(name, Sizes{number}) {}
  Attribute(std::string_view name, const Sizes& sizes)
      : name(name), numbers(sizes.begin(), sizes.end()) {}
  Attribute(std::string_view name, std::string_view text) : name(name), text(text) {}

  std::string_view name;
  std::vector<double> numbers;
  std::string text;
};
using Attributes = std::vector<Attribute>;

class Net {
 public:
  Net(int mtp, NamedSizes dims) : mtp_(mtp), dims_(std::move(dims)) {}

  // The depth of multi-token prediction that the job asks for. Whoever takes it must write it.
  int TakeMtp();
  int mtp() const { return graph_.mtp(); }
  // The size that the job gives this dimension, or 0.
  int64_t Given(std::string_view dimension) const;

  void Dimension(const v1::Dimension& dimension);
  // Of an example's length, and with no maximum if `positions` is 0.
  void Sequence(int64_t positions, bool is_limit);
  Value Input(const std::string& name, const Symbols& shape, std::string_view dtype = "i64");
  // It is declared once, however often it is asked for.
  Value Constant(const std::string& name, const Symbols& shape, std::string_view dtype = "bf16");
  Value Parameter(const std::string& name, const Sizes& shape);
  void Op(const std::string& name, std::string_view type, const std::vector<Value>& inputs,
          const std::vector<Value>& results, const Attributes& attributes);
  void Outputs(const std::vector<Value>& training, const std::vector<Value>& inference = {});

  // Calls `add` for each layer. A model that would be over the limit on operators is refused first.
  void Repeat(int64_t layers, absl::FunctionRef<void(int64_t layer)> add);
  // Keeps only the parameters of what `add` writes: modules that are held and never run.
  void Hold(absl::FunctionRef<void()> add);

  void Warn(const std::string& warning) { graph_.add_warnings(warning); }
  void Fail(const absl::Status& status) { status_.Update(status); }
  absl::StatusOr<v1::Graph> Finish() &&;

 private:
  enum class Mode : uint8_t { kWrite, kHold, kCount };

  int mtp_;
  NamedSizes dims_;
  v1::Graph graph_;
  absl::Status status_;
  Mode mode_ = Mode::kWrite;
  int64_t operators_ = 0;  // With those that were only held or counted.
  std::set<std::string> constants_;
};

// A module's place in the model. Its methods add an operator under the name of a child, or with ""
// under its own, and return the result.
class Scope {
 public:
  explicit Scope(Net& net, std::string name = "", int64_t layer = 0)
      : net_(&net), name_(std::move(name)), layer_(layer) {}

  Net& net() const { return *net_; }
  int64_t layer() const { return layer_; }
  std::string Name(std::string_view child) const;
  Scope operator/(std::string_view child) const { return Scope(*net_, Name(child), layer_); }
  // The item of this number in a list of layers, built as `layer` is.
  Scope Item(int64_t number, int64_t layer) const;

  Value Parameter(std::string_view child, const Sizes& shape) const;
  Value Op(std::string_view child, std::string_view type, const std::vector<Value>& inputs,
           const Attributes& attributes = {}) const;

  // The weight is [out, in], or for `transposed`, as in GPT-2, [in, out].
  Value Linear(std::string_view child, const Value& x, int64_t in, int64_t out, bool bias,
               bool transposed = false) const;
  Value Embedding(std::string_view child, const Value& ids, int64_t rows, int64_t size) const;
  Value Dropout(std::string_view child, const Value& x, double ratio) const;
  // In `shape`, 0 keeps a size and -1 takes the rest.
  Value Reshape(std::string_view child, const Value& x, const Sizes& shape) const;
  Value Transpose(std::string_view child, const Value& x, const Sizes& order) const;
  // Both work along the last dimension. The pieces may be given children's names.
  std::vector<Value> Split(std::string_view child, const Value& x, const Sizes& sizes,
                           const std::vector<std::string_view>& pieces = {}) const;
  Value Concat(std::string_view child, const std::vector<Value>& pieces) const;
  // From [batch, sequence, size] to [batch, size].
  Value Token(std::string_view child, const Value& x, int64_t position) const;

 private:
  Net* net_;
  std::string name_;
  int64_t layer_;
};

}  // namespace shardwright::huggingface
