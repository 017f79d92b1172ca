// An operator that brings its own rule: an equation, then clauses, as in "bi,io->bo; sum=i".
//
// A label that the results have can be split, unless `whole` lists it. One that they lack cannot,
// unless `sum` says that its shares add up. So leaving out `sum` costs speed, never correctness.
#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "ops_info/families/equation.h"
#include "ops_info/operator_info.h"

namespace shardwright {
namespace {

absl::Status ApplyClause(OpBuilder& op, const Equation& equation, std::string_view clause) {
  const std::pair<std::string_view, std::string_view> sides =
      absl::StrSplit(clause, absl::MaxSplits('=', 1));
  const std::string key = Keyword(sides.first);
  if (key != "sum" && key != "whole") {
    return BadInput("its rule has the clause ", Quote(clause), "; use sum=LABELS or whole=LABELS");
  }
  for (const char name : sides.second) {
    if (name == ',' || absl::ascii_isspace(name)) continue;
    const auto found = equation.labels.find(static_cast<unsigned char>(name));
    if (found == equation.labels.end() || (key == "sum" && found->second.kept)) {
      return BadInput("its rule's clause ", Quote(clause), " must list labels of the equation",
                      key == "sum" ? " that no result has" : "");
    }
    op.Set(found->second.dim, key == "sum" ? FactorKind::kSummed : FactorKind::kWhole);
  }
  return absl::OkStatus();
}

absl::Status FollowRule(OpBuilder& op) {
  const std::vector<std::string> pieces =
      absl::StrSplit(op.Text("rule", ""), ';', absl::SkipWhitespace());
  if (pieces.empty()) return BadInput("its rule is empty; write one such as \"bi,io->bo; sum=i\"");
  SW_ASSIGN_OR_RETURN(const Equation equation, Equation::Bind(op, pieces[0], true));
  for (size_t i = 1; i < pieces.size(); ++i) {
    SW_RETURN_IF_ERROR(ApplyClause(op, equation, pieces[i]));
  }
  for (const auto& [name, label] : equation.labels) {
    // Only the operator itself knows how large to make a dimension that no input has.
    if (label.uses == 0) op.Set(label.dim, FactorKind::kWhole);
    if (label.uses > 1 && !label.kept) op.traits().kernel = Kernel::kMatmul;
  }
  for (int i = 0; i < op.output_count(); ++i) {
    const bool declared = !op.declared().empty();
    Shape shape;
    for (const Dim& dim : equation.results[i]) shape.push_back(op.Size(dim));
    if (declared && shape != op.declared()[i].shape) {
      return BadInput("mismatched shapes: its rule gives a result of ", FormatShape(shape),
                      ", but that result is ", FormatShape(op.declared()[i].shape));
    }
    op.Output(equation.results[i], declared ? op.declared()[i].dtype : op.dtype(0));
  }
  op.IgnoreAttributes();
  return absl::OkStatus();
}

}  // namespace

const OperatorInfo& CustomOperator() {
  static const absl::NoDestructor<OperatorInfo> kInfo(
      OperatorInfo{"custom", "", 1, kAnyCount, {}, FollowRule});
  return *kInfo;
}

}  // namespace shardwright
