#include "formats/import/iopddl/read.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/io/file.h"
#include "formats/io/json_parser.h"
#include "strategy/solver/interner.h"

namespace shardwright {
namespace {

using solver::IntegerProblem;

enum Place : uint8_t {
  kFile,
  kProblem,
  kNodes,
  kEdges,
  kName,
  kLimit,
  // Lists of lists, with a row for each node or edge.
  kIntervals,
  kNodeCosts,
  kUsages,
  kEnds,
  kEdgeCosts,
  kRow,
  kNumber,
  kIgnored,
};

struct Field {
  Place parent;
  std::string_view key, path;
};

// By place.
constexpr std::array<Field, kRow> kFields = {{
    {kIgnored, "", "the top level"},
    {kFile, "problem", "problem"},
    {kProblem, "nodes", "nodes"},
    {kProblem, "edges", "edges"},
    {kProblem, "name", "name"},
    {kProblem, "usagelimit", "usage_limit"},
    {kNodes, "intervals", "nodes.intervals"},
    {kNodes, "costs", "nodes.costs"},
    {kNodes, "usages", "nodes.usages"},
    {kEdges, "nodes", "edges.nodes"},
    {kEdges, "costs", "edges.costs"},
}};

constexpr size_t kMaxTextBytes = 1 << 20;
constexpr size_t kMaxIgnoredKeys = 100;

bool IsTable(Place place) { return place >= kIntervals && place <= kEdgeCosts; }

// Reads "12", "12.0" or "1.2e1". A long double holds every 64-bit integer exactly.
// NOLINTBEGIN(google-runtime-float)
absl::StatusOr<int64_t> ParseWholeNumber(std::string_view text) {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  const std::string_view digits = absl::StripAsciiWhitespace(text);
  long double value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (digits.empty() || end != digits.end() || std::isnan(value)) {
    return BadInput(Quote(text), " is not a number");
  }
  if (error != std::errc() || value < -0x1p63L || value >= 0x1p63L) {
    return BadInput(Quote(text), " is past the limit of a signed 64-bit integer");
  }
  if (value == std::floor(value)) return static_cast<int64_t>(value);
  return BadInput(Quote(text), " is a fraction; only whole numbers are allowed");
}
// NOLINTEND(google-runtime-float)

class ProblemReader final : public JsonVisitor {
 public:
  absl::Status OnToken(JsonToken token, std::string_view text) override {
    const absl::Status status = Read(token, text);
    return status.ok() ? status : At(Where(), status);
  }

  absl::Status OnInteger(int64_t value) override {
    if (next_ != kNumber || row_.size() == solver::kMaxEdgeCosts) [[unlikely]] {
      return At(Where(), Number(value));
    }
    row_.push_back(value);
    return absl::OkStatus();
  }

  absl::Status OnSyntaxError(int64_t offset, std::string_view cause) override {
    return BadInput(Where(), ": not valid JSON at byte ", offset, ": ", cause);
  }

  absl::StatusOr<IntegerProblem> Finish(Warnings& warnings) && {
    for (const Place place : {kProblem, kNodes, kNodeCosts}) {
      if (seen_[place]) continue;
      return BadInput("this is not an IOPDDL problem: it has no ", Quote(kFields[place].path));
    }
    SW_RETURN_IF_ERROR(SameLength(kNodeCosts, kIntervals));
    SW_RETURN_IF_ERROR(SameLength(kNodeCosts, kUsages));
    SW_RETURN_IF_ERROR(SameLength(kEnds, kEdgeCosts));
    const int64_t node_count = std::ssize(rows_[kNodeCosts]);
    for (int n = 0; n < node_count; ++n) {
      const auto [begin, end] = pairs_[rows_[kIntervals][n]];
      problem_.nodes.push_back({rows_[kNodeCosts][n], rows_[kUsages][n], begin, end});
    }
    for (int e = 0; e < rows_[kEnds].size(); ++e) {
      const auto [row, column] = pairs_[rows_[kEnds][e]];
      for (const int64_t node : {row, column}) {
        if (!std::in_range<int>(node)) return BadInput("edge ", e, " names no node: ", node);
      }
      problem_.edges.push_back(
          {static_cast<int>(row), static_cast<int>(column), rows_[kEdgeCosts][e]});
    }
    problem_.lists = std::move(lists_).Release();
    SW_RETURN_IF_ERROR(problem_.Validate());
    if (!ignored_.empty()) warnings.push_back("unknown keys were ignored: " + QuoteList(ignored_));
    return std::move(problem_);
  }

 private:
  // The node, edge or key that is being read.
  std::string Where() const {
    if (next_ != kRow && next_ != kNumber) return std::string(kFields[field_].path);
    return absl::StrCat(kFields[field_].parent == kNodes ? "node " : "edge ", rows_[field_].size(),
                        " in ", kFields[field_].path);
  }

  absl::Status Read(JsonToken token, std::string_view text) {
    switch (token) {
      case JsonToken::kObject:
        if (next_ > kEdges && next_ != kIgnored) return Unexpected("an object");
        open_.push_back(next_);
        break;
      case JsonToken::kList:
        if (!IsTable(next_) && next_ != kRow && next_ != kIgnored) return Unexpected("a list");
        open_.push_back(next_);
        if (next_ != kIgnored) next_ = next_ == kRow ? kNumber : kRow;
        break;
      case JsonToken::kEnd:
        if (open_.back() == kRow) SW_RETURN_IF_ERROR(EndRow());
        next_ = open_.back() == kRow ? kRow : kIgnored;
        open_.pop_back();
        break;
      case JsonToken::kKey:
        return Key(text);
      case JsonToken::kNull:
        if (next_ == kLimit || next_ == kName || next_ == kEdges) break;
        return Unexpected("null");
      default:
        if (token == JsonToken::kString && next_ == kName) {
          problem_.name = text;
          break;
        }
        if (next_ != kNumber && next_ != kLimit) return Unexpected(Quote(text));
        SW_ASSIGN_OR_RETURN(const int64_t value, ParseWholeNumber(text));
        return Number(value);
    }
    return absl::OkStatus();
  }

  absl::Status Key(std::string_view key) {
    next_ = kIgnored;
    if (open_.back() == kIgnored) return absl::OkStatus();
    for (int place = kProblem; place < kRow; ++place) {
      if (kFields[place].parent != open_.back() || kFields[place].key != Keyword(key)) continue;
      next_ = field_ = static_cast<Place>(place);
      return std::exchange(seen_[place], true) ? BadInput("it is given twice") : absl::OkStatus();
    }
    if (ignored_.size() < kMaxIgnoredKeys) ignored_.emplace_back(key);
    return absl::OkStatus();
  }

  absl::Status Number(int64_t value) {
    if (next_ == kLimit) {
      problem_.limit = value;
    } else if (next_ != kNumber) {
      return Unexpected("a number");
    } else if (row_.size() == solver::kMaxEdgeCosts) {
      return BadInput("it is past the limit of ", solver::kMaxEdgeCosts, " numbers");
    } else {
      row_.push_back(value);
    }
    return absl::OkStatus();
  }

  absl::Status EndRow() {
    if (rows_[field_].size() == solver::kMaxNodesOrEdges) {
      return BadInput("the limit is ", solver::kMaxNodesOrEdges, " of them");
    }
    if (field_ == kIntervals || field_ == kEnds) {
      if (row_.size() != 2) return BadInput("it has ", row_.size(), " numbers; give two");
      rows_[field_].push_back(static_cast<int>(pairs_.size()));
      pairs_.emplace_back(row_[0], row_[1]);
    } else {
      rows_[field_].push_back(lists_.Add(row_));
    }
    row_.clear();
    return absl::OkStatus();
  }

  // Under an unknown key, nothing is.
  absl::Status Unexpected(std::string_view found) const {
    if (next_ == kIgnored) return absl::OkStatus();
    std::string_view wanted = "an object";
    if (next_ == kName) wanted = "a string";
    if (next_ == kLimit || next_ == kNumber) wanted = "a whole number";
    if (IsTable(next_)) wanted = "a list of lists";
    if (next_ == kRow) wanted = "a list of whole numbers";
    return BadInput("found ", found, " where ", wanted, " belongs");
  }

  absl::Status SameLength(Place a, Place b) const {
    if (rows_[a].size() == rows_[b].size()) return absl::OkStatus();
    return BadInput(kFields[a].path, " has ", rows_[a].size(), " entries but ", kFields[b].path,
                    " has ", rows_[b].size(), ", so ",
                    kFields[a].parent == kNodes ? "node " : "edge ",
                    std::min(rows_[a].size(), rows_[b].size()), " is incomplete");
  }

  std::vector<Place> open_;
  Place next_ = kFile;   // What the next value is.
  Place field_ = kFile;  // The last known key.
  std::array<bool, kRow> seen_ = {};
  std::vector<int64_t> row_;
  std::array<std::vector<int>, kRow> rows_;  // Indices into `pairs_` or `lists_`.
  std::vector<std::pair<int64_t, int64_t>> pairs_;
  solver::Interner<int64_t> lists_;
  std::vector<std::string> ignored_;
  IntegerProblem problem_;
};

}  // namespace

absl::StatusOr<IntegerProblem> ReadIopddl(ByteStream bytes, Warnings& warnings) {
  ByteStream checked = [text = AsUtf8(Gunzipped(std::move(bytes))),
                        size = int64_t{0}]() mutable -> absl::StatusOr<std::string_view> {
    SW_ASSIGN_OR_RETURN(const std::string_view block, text());
    if (size == 0 && block.empty()) return BadInput("the file is empty");
    if (size == 0 && block.starts_with(kGitLfsPointer)) return GitLfsPointerError();
    size += std::ssize(block);
    if (size <= kMaxProblemBytes) return block;
    return BadInput("the problem is over the limit of 4 GiB once decompressed");
  };
  ProblemReader reader;
  SW_RETURN_IF_ERROR(ParseJson(std::move(checked), kMaxTextBytes, reader));
  return std::move(reader).Finish(warnings);
}

}  // namespace shardwright
