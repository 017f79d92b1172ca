// Gives symbolic dimensions their sizes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/text.h"
#include "graph/source.h"
#include "passes/caveat.h"

namespace shardwright {

struct DimensionOptions {
  int64_t batch = 0;  // 0 if not given.
  int64_t seq = 0;
  std::map<std::string, int64_t> named;
  bool use_examples = false;  // Fall back on the graph's example sizes, with a warning.
};

class Dimensions {
 public:
  // Fails if an input, parameter or constant still has an unbound dimension, listing them all.
  static absl::StatusOr<Dimensions> Bind(const GraphSource& source, const DimensionOptions& options,
                                         Caveats& caveats);

  // Evaluates sizes such as "64", "batch" and "(batch*seq)//batch".
  absl::StatusOr<Shape> Evaluate(const std::vector<std::string>& sizes) const;

  // The symbol that stands for the batch; empty if the graph was saved with a fixed one.
  const std::string& batch_name() const { return batch_name_; }

 private:
  std::map<std::string, int64_t, std::less<>> sizes_;
  std::string batch_name_;
};

}  // namespace shardwright
