#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/builder/graph_writer.h"
#include "formats/import/readers.h"
#include "service/cli/requests.h"
#include "service/flags/flag_values.h"
#include "service/flags/options.h"

namespace shardwright {
namespace {

// Between commas, with or without brackets. Nothing if one is not a number.
template <typename Number>
std::optional<std::vector<Number>> NumbersIn(std::string_view text, std::string_view separators) {
  const std::string ignored = absl::StrCat(separators, "()[] \t");
  std::vector<Number> numbers;
  for (const std::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(ignored), absl::SkipEmpty())) {
    bool read = false;
    if constexpr (std::is_integral_v<Number>) {
      read = absl::SimpleAtoi(word, &numbers.emplace_back());
    } else {
      read = absl::SimpleAtod(word, &numbers.emplace_back());
    }
    if (!read) return std::nullopt;
  }
  return numbers;
}

absl::Status AddInput(const std::string& text, v1::Tensor& tensor) {
  const std::pair<std::string_view, std::string_view> sides =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  const std::string_view shape = Keyword(sides.first) == "scalar" ? "" : sides.first;
  for (const std::string_view word :
       absl::StrSplit(shape, absl::ByAnyChar("xX,()[] \t"), absl::SkipEmpty())) {
    const absl::StatusOr<int64_t> size = ParseCount("--input", word);
    if (!size.ok()) {
      return BadInput("--input is ", Quote(text),
                      "; write a shape such as 64x128, 64:i64 or scalar");
    }
    tensor.add_shape()->set_string_value(absl::StrCat(*size));
  }
  tensor.set_dtype(Printable(sides.second));
  return absl::OkStatus();
}

absl::Status AddAttribute(const std::string& text, v1::Op& op) {
  const size_t equals = text.find('=');
  const std::string name = Printable(absl::StripAsciiWhitespace(text.substr(0, equals)));
  if (equals == std::string::npos || name.empty()) {
    return BadInput("--attr is ", Quote(text), "; write NAME=VALUE");
  }
  if (op.attrs().contains(name)) return BadInput("--attr ", Quote(name), " is given twice");
  const std::string value = text.substr(equals + 1);
  if (const auto numbers = NumbersIn<double>(value, ",")) {
    SetNumbers(op, name, *numbers);
  } else {
    SetText(op, name, Printable(value));
  }
  return absl::OkStatus();
}

// "((2,4),(4,1))" or "[[2,4],[4,1]]"; for one input "(2,4)" or "2,4" will do.
absl::Status AddStrategy(const std::string& text, v1::DescribeOperatorRequest& request) {
  const absl::Status malformed = BadInput(
      "--strategy is ", Quote(text), "; write the slices of each input, as in '((2,4),(4,1))'");
  std::vector<std::string_view> lists;
  size_t opened = std::string::npos;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool opens = text[i] == '(' || text[i] == '[';
    const bool closes = text[i] == ')' || text[i] == ']';
    depth += opens ? 1 : (closes ? -1 : 0);
    if (depth < 0 || depth > 2) return malformed;
    if (closes && opened != std::string::npos) {
      lists.push_back(std::string_view(text).substr(opened, i - opened));
    }
    if (opens || closes) opened = opens ? i : std::string::npos;
  }
  const auto all = NumbersIn<int64_t>(text, ",");
  if (depth != 0 || !all) return malformed;
  if (lists.empty()) lists.emplace_back(text);
  size_t taken = 0;
  for (const std::string_view list : lists) {
    const auto counts = NumbersIn<int64_t>(list, ",").value_or(std::vector<int64_t>());
    request.add_strategy()->mutable_counts()->Assign(counts.begin(), counts.end());
    taken += counts.size();
  }
  return taken == all->size() ? absl::OkStatus() : malformed;
}

}  // namespace

absl::StatusOr<v1::DescribeOperatorRequest> MakeOperatorRequest(const Arguments& arguments) {
  v1::DescribeOperatorRequest request;
  v1::Op& op = *request.mutable_op();
  op.set_type(Printable(arguments.op));
  for (const std::string& text : arguments.inputs) {
    SW_RETURN_IF_ERROR(AddInput(text, *request.add_inputs()));
  }
  for (const std::string& text : arguments.attrs) SW_RETURN_IF_ERROR(AddAttribute(text, op));
  SW_ASSIGN_OR_RETURN(const int64_t outputs, Whole("--outputs", arguments.outputs, 1));
  if (outputs > kMaxOperators) return BadInput("--outputs is over the limit of ", kMaxOperators);
  for (int64_t i = 0; i < outputs; ++i) op.add_outputs();
  if (arguments.strategy) SW_RETURN_IF_ERROR(AddStrategy(*arguments.strategy, request));
  SW_RETURN_IF_ERROR(ReadOptions(arguments, request));
  SW_RETURN_IF_ERROR(ReadOptions(arguments, *request.mutable_options()));
  SW_ASSIGN_OR_RETURN(*request.mutable_cluster(), ReadCluster(arguments.cluster));
  return request;
}

}  // namespace shardwright
