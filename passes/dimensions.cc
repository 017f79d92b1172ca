#include "passes/dimensions.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright {
namespace {

using Sizes = std::map<std::string, int64_t, std::less<>>;

constexpr std::array<std::string_view, 2> kBatchNames = {"batch", "batchsize"};
constexpr std::array<std::string_view, 5> kSequenceNames = {"seq", "seqlen", "seqlength",
                                                            "sequence", "sequencelength"};

// Integer arithmetic with + - * // and parentheses. Names without a size count as 1, and are noted.
class Expression {
 public:
  Expression(std::string_view text, const Sizes& sizes, std::vector<std::string>& unbound)
      : rest_(text), sizes_(sizes), unbound_(unbound) {}

  std::optional<int64_t> Evaluate() {
    const int64_t value = Sum(0);
    return Accept("") && rest_.empty() && valid_ ? std::optional(value) : std::nullopt;
  }

 private:
  bool Accept(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  int64_t Sum(int depth) {
    int64_t value = Product(depth);
    for (bool plus = false; (plus = Accept("+")) || Accept("-");) {
      value = SaturatingSum(value, (plus ? 1 : -1) * Product(depth));
    }
    return value;
  }

  int64_t Product(int depth) {
    int64_t value = Atom(depth);
    for (bool times = false; (times = Accept("*")) || Accept("//") || Accept("/");) {
      const int64_t other = Atom(depth);
      value = times ? SaturatingProduct(value, other) : other == 0 ? -1 : value / other;
    }
    return value;
  }

  int64_t Atom(int depth) {
    if (depth < kMaxNesting && Accept("(")) {
      const int64_t value = Sum(depth + 1);
      valid_ &= Accept(")");
      return value;
    }
    const auto* end = std::ranges::find_if_not(
        rest_, [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.'; });
    const std::string_view word(rest_.begin(), end);
    rest_.remove_prefix(word.size());
    if (word.empty() || absl::ascii_isdigit(word[0])) {
      int64_t number = 0;
      valid_ &= absl::SimpleAtoi(word, &number);
      return Saturate(number);
    }
    if (const auto found = sizes_.find(word); found != sizes_.end()) return found->second;
    unbound_.emplace_back(word);
    return 1;
  }

  std::string_view rest_;
  const Sizes& sizes_;
  std::vector<std::string>& unbound_;
  bool valid_ = true;
};

absl::StatusOr<int64_t> EvaluateSize(const std::string& text, const Sizes& sizes,
                                     std::vector<std::string>& unbound) {
  if (int64_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  if (double number = 0; absl::SimpleAtod(text, &number)) {
    if (number == std::floor(number)) return SaturatingCast(number);
    return BadInput("the size ", Quote(text), " is not a whole number");
  }
  if (const auto found = sizes.find(text); found != sizes.end()) return found->second;
  const size_t before = unbound.size();
  if (const auto value = Expression(text, sizes, unbound).Evaluate()) return *value;
  unbound.resize(before);  // It is no expression, so it is a name with unusual characters.
  unbound.push_back(text);
  return 1;
}

// The symbols of the declared tensors, in order of appearance.
absl::StatusOr<std::vector<std::string>> Symbols(const GraphSource& source) {
  std::vector<std::string> symbols;
  for (const auto* tensors : {&source.inputs, &source.parameters, &source.constants}) {
    for (const TensorSource& tensor : *tensors) {
      for (const std::string& size : tensor.shape) {
        SW_RETURN_IF_ERROR(
            At("tensor " + Quote(tensor.name), EvaluateSize(size, {}, symbols).status()));
      }
    }
  }
  Sizes seen;
  std::erase_if(symbols, [&](const std::string& name) { return !seen.emplace(name, 0).second; });
  return symbols;
}

template <size_t N>
bool IsOneOf(const std::string& name, const std::array<std::string_view, N>& names) {
  return std::ranges::count(names, Keyword(name)) > 0;
}

// The symbol with a usual name for the batch, or else the one that leads the first input.
std::string BatchName(const GraphSource& source, const std::vector<std::string>& symbols) {
  for (const std::string& name : symbols) {
    if (IsOneOf(name, kBatchNames)) return name;
  }
  for (const TensorSource& input : source.inputs) {
    if (input.shape.empty()) continue;
    const std::string& first = input.shape[0];
    return std::ranges::count(symbols, first) > 0 && !IsOneOf(first, kSequenceNames) ? first : "";
  }
  return "";
}

absl::Status ApplyDeclaredRanges(const GraphSource& source, bool use_examples, Sizes& sizes,
                                 Caveats& caveats) {
  for (const DimSource& dim : source.dims) {
    const int64_t assumed = use_examples && dim.example > 0 ? dim.example : dim.assumed;
    if (assumed > 0 && sizes.emplace(dim.name, Saturate(assumed)).second) {
      caveats.push_back({.kind = Caveat::kAssumedSize, .subject = dim.name, .size = assumed});
    }
    const auto size = sizes.find(dim.name);
    if (size == sizes.end()) continue;
    if (dim.max > 0 && size->second > dim.max) {
      return BadInput(Quote(dim.name), " = ", size->second, " is past the model's maximum of ",
                      dim.max);
    }
    if (dim.advised_max > 0 && size->second > dim.advised_max) {
      caveats.push_back({.kind = Caveat::kPastAdvisedSize,
                         .subject = dim.name,
                         .size = size->second,
                         .limit = dim.advised_max});
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Dimensions> Dimensions::Bind(const GraphSource& source,
                                            const DimensionOptions& options, Caveats& caveats) {
  SW_ASSIGN_OR_RETURN(const std::vector<std::string> symbols, Symbols(source));
  Dimensions dims;
  dims.batch_name_ = BatchName(source, symbols);
  bool has_sequence = false;
  for (const std::string& name : symbols) {
    if (options.batch > 0 && name == dims.batch_name_) dims.sizes_[name] = Saturate(options.batch);
    if (options.seq > 0 && IsOneOf(name, kSequenceNames)) {
      dims.sizes_[name] = Saturate(options.seq);
      has_sequence = true;
    }
  }
  for (const auto& [given, size] : options.named) {
    auto name = std::ranges::find(symbols, given);
    if (name == symbols.end()) name = std::ranges::find(symbols, Keyword(given), Keyword);
    if (name == symbols.end()) {
      return BadInput("--dim ", Quote(given), ": the model has no such dimension; it has ",
                      symbols.empty() ? "no symbolic ones" : QuoteList(symbols, 50));
    }
    if (size < 1) return BadInput("--dim ", Quote(given), " is ", size, "; the least is 1");
    if (const int64_t other = dims.sizes_.emplace(*name, Saturate(size)).first->second;
        other != Saturate(size)) {
      return BadInput("dimension ", Quote(*name), " is given as both ", other, " and ", size);
    }
  }
  if (options.seq > 0 && !has_sequence) caveats.push_back({Caveat::kNoSequence});
  SW_RETURN_IF_ERROR(ApplyDeclaredRanges(source, options.use_examples, dims.sizes_, caveats));

  std::vector<std::string> unbound;
  std::string flags;
  for (const std::string& name : symbols) {
    if (dims.sizes_.contains(name)) continue;
    unbound.push_back(name);
    absl::StrAppend(&flags, name == dims.batch_name_        ? " --batch N"
                            : IsOneOf(name, kSequenceNames) ? " --seq N"
                                                            : " --dim " + Printable(name) + "=N");
  }
  if (!unbound.empty()) {
    std::vector<std::string> inputs;
    for (const TensorSource& input : source.inputs) {
      if (!dims.Evaluate(input.shape).ok()) inputs.push_back(input.name);
    }
    return BadInput("unbound dimensions: ", QuoteList(unbound, 1000), "; give", flags,
                    inputs.empty() ? "" : " for the shape of " + QuoteList(inputs));
  }
  return dims;
}

absl::StatusOr<Shape> Dimensions::Evaluate(const std::vector<std::string>& sizes) const {
  Shape shape;
  std::vector<std::string> unbound;
  for (const std::string& size : sizes) {
    SW_ASSIGN_OR_RETURN(shape.emplace_back(), EvaluateSize(size, sizes_, unbound));
  }
  if (!unbound.empty()) return BadInput("unbound dimensions: ", QuoteList(unbound));
  SW_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

}  // namespace shardwright
