// The one text form of a layout, used in plans, pins, messages and tests: a placement for each
// mesh axis, as in "S(0),R" or "S(1,outer=3),P". docs/concepts.md gives the grammar.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/layout.h"

namespace shardwright {

std::string FormatLayout(const Layout& layout, const Mesh& mesh);

// The text of each placement: it is split at the commas that are outside parentheses.
std::vector<std::string> SplitPlacements(std::string_view text);

// Reads a layout for a tensor of `shape`, checks it and normalizes it.
absl::StatusOr<Layout> ParseLayout(std::string_view text, const Shape& shape, const Mesh& mesh);

// For each dimension, the names of the axes that split it, major first and joined by '*'.
std::vector<std::string> TensorMap(const Layout& layout, const Shape& shape, const Mesh& mesh);

// A layout in which '*' leaves an axis open; or "replicated", on a mesh of any rank.
class LayoutPattern {
 public:
  static absl::StatusOr<LayoutPattern> Parse(std::string_view text);

  // The number of mesh axes that the pattern speaks of, or 0 if it suits any mesh.
  int rank() const { return static_cast<int>(axes_.size()); }

  // I and R match each other, and a split that gives no `inner` or `order` matches any.
  bool Matches(const Layout& layout, const Shape& shape, const Mesh& mesh) const;

 private:
  struct Axis {
    std::optional<State> state;
    int64_t dim = 0;
    int64_t outer = 1;
    std::optional<int64_t> inner, order;
  };
  static absl::StatusOr<Axis> ParseAxis(std::string_view text);
  friend absl::StatusOr<Layout> ParseLayout(std::string_view, const Shape&, const Mesh&);

  std::vector<Axis> axes_;
};

}  // namespace shardwright
