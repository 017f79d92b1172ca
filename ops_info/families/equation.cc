#include "ops_info/families/equation.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace shardwright {
namespace {

using Term = std::vector<int>;

absl::StatusOr<Term> ParseTerm(std::string_view text, int ellipsis_rank) {
  Term term;
  for (bool seen = false; !text.empty(); text.remove_prefix(1)) {
    if (text.starts_with("...") && !std::exchange(seen, true)) {
      for (int i = ellipsis_rank; i > 0; --i) term.push_back(-i);
      text.remove_prefix(2);
    } else if (absl::ascii_isalpha(text[0])) {
      term.push_back(text[0]);
    } else {
      return BadInput("its equation has ", Quote(text.substr(0, 1)), " where a letter is needed");
    }
  }
  return term;
}

absl::StatusOr<std::vector<Term>> ReadInputs(OpBuilder& op, std::string_view text,
                                             Equation& equation) {
  const std::vector<std::string_view> texts = absl::StrSplit(text, ',');
  if (texts.size() != op.input_count()) {
    return BadInput("its equation has ", texts.size(),
                    " terms before '->', but needs a term for each ", "input, of which it has ",
                    op.input_count());
  }
  std::vector<Term> terms(texts.size());
  for (int i = 0; i < terms.size(); ++i) {
    const int unnamed = std::max(op.rank(i) + 3 - static_cast<int>(texts[i].size()), 0);
    SW_ASSIGN_OR_RETURN(terms[i], ParseTerm(texts[i], unnamed));
    SW_RETURN_IF_ERROR(op.NeedRank(i, std::ssize(terms[i]), std::ssize(terms[i])));
    for (int d = 0; d < op.rank(i); ++d) {
      Equation::Label& label = equation.labels[terms[i][d]];
      if (label.size == 1) label.size = op.shape(i)[d];
      ++label.uses;
      (i == 0 ? label.in_first : label.in_others) = true;
    }
  }
  return terms;
}

absl::StatusOr<std::vector<Term>> ReadResults(OpBuilder& op, std::string_view text, bool custom,
                                              Equation& equation) {
  std::vector<std::string_view> texts = {text};
  if (custom) texts = absl::StrSplit(text, ',');
  if (custom && texts.size() != op.output_count()) {
    return BadInput("its equation has ", texts.size(), " terms after '->', but it has ",
                    op.output_count(), " outputs");
  }
  const int ellipsis_rank =
      equation.labels.empty() ? 0 : std::max(-equation.labels.begin()->first, 0);
  std::vector<Term> terms(texts.size());
  for (int i = 0; i < terms.size(); ++i) {
    SW_ASSIGN_OR_RETURN(terms[i], ParseTerm(texts[i], ellipsis_rank));
    const bool declared =
        !op.declared().empty() && op.declared()[i].shape.size() == terms[i].size();
    for (int d = 0; d < terms[i].size(); ++d) {
      const int name = terms[i][d];
      const bool fresh = !equation.labels.contains(name);
      if ((fresh && !declared) || std::ranges::count(terms[i], name) > 1) {
        return BadInput("the result ", Quote(texts[i]), " has a label that is new or repeated");
      }
      if (fresh) equation.labels[name].size = op.declared()[i].shape[d];
      equation.labels[name].kept = true;
    }
  }
  return terms;
}

}  // namespace

absl::StatusOr<Equation> Equation::Bind(OpBuilder& op, std::string text, bool custom) {
  std::erase_if(text, absl::ascii_isspace);
  const size_t arrow = text.find("->");
  Equation equation;
  SW_ASSIGN_OR_RETURN(const std::vector<Term> inputs,
                      ReadInputs(op, text.substr(0, arrow), equation));
  std::vector<Term> results(1);
  if (arrow != std::string::npos) {
    SW_ASSIGN_OR_RETURN(results, ReadResults(op, text.substr(arrow + 2), custom, equation));
  } else if (custom) {
    return BadInput("its rule needs '->' and a term for each output, as in \"bi,io->bo; sum=i\"");
  }
  for (auto& [name, label] : equation.labels) {
    if (arrow == std::string::npos && (name < 0 || label.uses == 1)) {
      results[0].push_back(name);
      label.kept = true;
    }
    label.dim = op.NewDim(label.size);
    const GemmRole side = label.in_first ? GemmRole::kRows : GemmRole::kColumns;
    const bool shared = label.in_first && label.in_others;
    op.Set(label.dim, !label.kept ? GemmRole::kInner : shared ? GemmRole::kBatch : side);
  }
  const auto dims_of = [&](const Term& term) {
    Dims dims;
    for (const int name : term) dims.push_back(equation.labels[name].dim);
    return dims;
  };
  for (int i = 0; i < inputs.size(); ++i) SW_RETURN_IF_ERROR(op.Broadcast(i, dims_of(inputs[i])));
  std::ranges::transform(results, std::back_inserter(equation.results), dims_of);
  return equation;
}

}  // namespace shardwright
