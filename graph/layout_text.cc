#include "graph/layout_text.h"

#include <algorithm>
#include <bit>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

int64_t FromEnd(int64_t dim, const Shape& shape) { return dim < 0 ? dim + std::ssize(shape) : dim; }

}  // namespace

std::vector<std::string> SplitPlacements(std::string_view text) {
  std::vector<std::string> pieces(1);
  bool inside = false;
  for (const char c : text) {
    if (c == '(' || c == ')') inside = c == '(';
    if (c == ',' && !inside) {
      pieces.emplace_back();
    } else {
      pieces.back() += c;
    }
  }
  return pieces;
}

std::string FormatLayout(const Layout& layout, const Mesh& mesh) {
  const bool ordered = InMeshOrder(layout);
  std::string text;
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement& p = layout[axis];
    if (axis > 0) text += ',';
    text += "IRPS"[static_cast<int>(p.state)];
    if (!p.split()) continue;
    absl::StrAppend(&text, "(", p.part.dim);
    if (p.part.outer != 1) absl::StrAppend(&text, ",outer=", p.part.outer);
    if (p.part.inner != 1) absl::StrAppend(&text, ",inner=", p.part.inner);
    if (!ordered) absl::StrAppend(&text, ",order=", p.order);
    text += ')';
  }
  return text;
}

absl::StatusOr<Layout> ParseLayout(std::string_view text, const Shape& shape, const Mesh& mesh) {
  SW_ASSIGN_OR_RETURN(const LayoutPattern pattern, LayoutPattern::Parse(text));
  if (pattern.rank() != 0 && pattern.rank() != mesh.rank()) {
    return BadInput("layout ", Quote(text), " has ", pattern.rank(), " placements, but mesh ",
                    mesh.ToString(), " has ", mesh.rank(), " axes");
  }
  Layout layout;
  for (int axis = 0; axis < pattern.rank(); ++axis) {
    const LayoutPattern::Axis& given = pattern.axes_[axis];
    if (!given.state) return BadInput("layout ", Quote(text), ": only a pin may use '*'");
    Placement placement{.state = *given.state};
    if (placement.split()) {
      placement.part = {.dim = static_cast<int>(FromEnd(given.dim, shape)),
                        .outer = given.outer,
                        .inner = given.inner.value_or(1)};
      placement.order = static_cast<int8_t>(
          given.order.value_or(std::popcount(layout.AxesSplitting(placement.part))));
    }
    layout[axis] = placement;
  }
  SW_RETURN_IF_ERROR(At("layout " + Quote(text), CheckLayout(layout, shape, mesh)));
  return Normalize(layout, shape, mesh);
}

std::vector<std::string> TensorMap(const Layout& layout, const Shape& shape, const Mesh& mesh) {
  std::vector<std::string> map(shape.size());
  for (int dim = 0; dim < shape.size(); ++dim) {
    for (const int axis : layout.AxesOfDim(dim)) {
      absl::StrAppend(&map[dim], map[dim].empty() ? "" : "*", mesh.names[axis]);
    }
  }
  return map;
}

absl::StatusOr<LayoutPattern::Axis> LayoutPattern::ParseAxis(std::string_view text) {
  const absl::Status error =
      BadInput(Quote(text), " is not a placement; write S(dim), I, R or P for each mesh axis, ",
               "as in 'S(0),I'");
  const std::string_view word = text.substr(0, text.find('('));
  std::string_view arguments = text.substr(word.size());
  if (!arguments.empty() &&
      !(absl::ConsumePrefix(&arguments, "(") && absl::ConsumeSuffix(&arguments, ")"))) {
    return error;
  }
  if (arguments.empty()) {
    if (word == "*") return Axis{};
    if (word == "i" || word == "replicate") return Axis{.state = State::kInvariant};
    if (word == "r") return Axis{.state = State::kReplicated};
    if (word == "p" || word == "partial") return Axis{.state = State::kPartial};
    return error;
  }
  if (word != "s" && word != "shard") return error;
  Axis axis{.state = State::kSplit};
  bool first = true;
  for (std::string_view argument : absl::StrSplit(arguments, ',')) {
    int64_t* field = nullptr;
    if (std::exchange(first, false)) {
      absl::ConsumePrefix(&argument, "dim=");
      field = &axis.dim;
    } else if (absl::ConsumePrefix(&argument, "outer=")) {
      field = &axis.outer;
    } else if (absl::ConsumePrefix(&argument, "inner=")) {
      field = &axis.inner.emplace();
    } else if (absl::ConsumePrefix(&argument, "order=")) {
      field = &axis.order.emplace();
    }
    if (field == nullptr || !absl::SimpleAtoi(argument, field)) return error;
  }
  if (axis.dim < -kMaxRank || axis.dim >= kMaxRank || axis.order.value_or(0) < 0 ||
      axis.order.value_or(0) >= kMaxMeshAxes) {
    return BadInput("placement ", Quote(text), " is past the limits of ", kMaxRank,
                    " dimensions and ", kMaxMeshAxes, " mesh axes");
  }
  return axis;
}

absl::StatusOr<LayoutPattern> LayoutPattern::Parse(std::string_view text) {
  std::string plain = absl::AsciiStrToLower(text);
  std::erase_if(plain, [](char c) { return absl::ascii_isspace(c) || c == '[' || c == ']'; });
  LayoutPattern pattern;
  if (plain == "replicated") return pattern;
  for (const std::string_view piece : SplitPlacements(plain)) {
    SW_ASSIGN_OR_RETURN(pattern.axes_.emplace_back(), ParseAxis(piece));
  }
  if (pattern.rank() > kMaxMeshAxes) {
    return BadInput(Quote(text), " is over the limit of ", kMaxMeshAxes, " mesh axes");
  }
  return pattern;
}

bool LayoutPattern::Matches(const Layout& layout, const Shape& shape, const Mesh& mesh) const {
  const Layout plain = WithoutGradient(layout);
  if (axes_.empty()) return plain == Layout{};
  for (int axis = 0; axis < rank(); ++axis) {
    const Axis& wanted = axes_[axis];
    const Placement& p = plain[axis];
    if (!wanted.state) continue;
    const int64_t dim = FromEnd(wanted.dim, shape);
    if (wanted.state == State::kSplit && (dim < 0 || dim >= shape.size())) return false;
    if (mesh.sizes[axis] == 1) continue;
    if (p.state != (wanted.state == State::kReplicated ? State::kInvariant : *wanted.state)) {
      return false;
    }
    if (p.split() && (p.part.dim != dim || p.part.outer != wanted.outer ||
                      p.part.inner != wanted.inner.value_or(p.part.inner) ||
                      p.order != wanted.order.value_or(p.order))) {
      return false;
    }
  }
  return true;
}

}  // namespace shardwright
