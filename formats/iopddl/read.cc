#include "formats/iopddl/read.h"

#include <array>
#include <boost/json/basic_parser_impl.hpp>
#include <boost/json/src.hpp>
#include <limits>
#include <optional>
#include <utility>

#include "base/limits.h"
#include "base/status.h"
#include "formats/file.h"
#include "formats/iopddl/whole_number.h"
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

// Collects the file's rows. Boost.JSON fixes the names of the events.
class Handler {
 public:
  using Error = boost::system::error_code;
  using Text = boost::json::string_view;

  static constexpr size_t max_object_size = std::numeric_limits<size_t>::max();
  static constexpr size_t max_array_size = std::numeric_limits<size_t>::max();
  static constexpr size_t max_key_size = kMaxTextBytes;
  static constexpr size_t max_string_size = kMaxTextBytes;

  static bool on_document_begin(Error&) { return true; }
  static bool on_document_end(Error&) { return true; }
  static bool on_comment_part(Text, Error&) { return true; }
  static bool on_comment(Text, Error&) { return true; }

  bool on_object_begin(Error& error) {
    if (next_ > kEdges && next_ != kIgnored) return Unexpected("an object", error);
    open_.push_back(next_);
    return true;
  }
  bool on_object_end(size_t, Error&) { return Close(); }

  bool on_array_begin(Error& error) {
    if (!IsTable(next_) && next_ != kRow && next_ != kIgnored) return Unexpected("a list", error);
    open_.push_back(next_);
    if (next_ != kIgnored) next_ = next_ == kRow ? kNumber : kRow;
    return true;
  }
  bool on_array_end(size_t, Error& error) {
    if (open_.back() != kRow) return Close();
    if ((field_ == kIntervals || field_ == kEnds) && row_.size() != 2) {
      return Fail(BadInput("it has ", row_.size(), " numbers; give two"), error);
    }
    if (rows_[field_].size() == solver::kMaxNodesOrEdges) {
      return Fail(BadInput("the limit is ", solver::kMaxNodesOrEdges, " of them"), error);
    }
    if (field_ == kIntervals || field_ == kEnds) {
      rows_[field_].push_back(static_cast<int>(pairs_.size()));
      pairs_.emplace_back(row_[0], row_[1]);
    } else {
      rows_[field_].push_back(lists_.Add(row_));
    }
    row_.clear();
    open_.pop_back();
    next_ = kRow;
    return true;
  }

  bool on_key_part(Text part, size_t, Error&) { return Gather(part); }
  bool on_string_part(Text part, size_t, Error&) { return Gather(part); }
  bool on_number_part(Text part, Error& error) {
    return text_.size() < kMaxTextBytes ? Gather(part) : Unexpected("an endless number", error);
  }

  bool on_key(Text last, size_t, Error& error) {
    const std::string key = Whole(last);
    next_ = kIgnored;
    if (open_.back() == kIgnored) return true;
    for (int place = kProblem; place < kRow; ++place) {
      if (kFields[place].parent != open_.back() || kFields[place].key != Keyword(key)) continue;
      next_ = field_ = static_cast<Place>(place);
      return !std::exchange(seen_[place], true) || Fail(BadInput("it is given twice"), error);
    }
    if (ignored_.size() < kMaxIgnoredKeys) ignored_.push_back(key);
    return true;
  }

  bool on_string(Text last, size_t, Error& error) {
    if (next_ != kName) return Written(last, error);
    problem_.name = Whole(last);
    return true;
  }
  bool on_int64(int64_t value, Text, Error& error) {
    text_.clear();
    return Number(value, error);
  }
  bool on_uint64(uint64_t, Text last, Error& error) { return Written(last, error); }
  bool on_double(double, Text last, Error& error) { return Written(last, error); }
  bool on_bool(bool, Error& error) {
    return next_ == kIgnored || Unexpected("true or false", error);
  }
  bool on_null(Error& error) {
    return next_ == kIgnored || next_ == kLimit || next_ == kName || next_ == kEdges ||
           Unexpected("null", error);
  }

  const absl::Status& status() const { return status_; }

  // The node, edge or key that is being read.
  std::string Where() const {
    if (next_ != kRow && next_ != kNumber) return std::string(kFields[field_].path);
    return absl::StrCat(kFields[field_].parent == kNodes ? "node " : "edge ", rows_[field_].size(),
                        " in ", kFields[field_].path);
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
  bool Close() {
    open_.pop_back();
    next_ = kIgnored;
    return true;
  }

  bool Gather(Text part) {
    text_ += part;
    return true;
  }

  std::string Whole(Text last) { return std::exchange(text_, {}).append(last); }

  bool Written(Text last, Error& error) {
    const std::string text = Whole(last);
    if (next_ != kNumber && next_ != kLimit) {
      return next_ == kIgnored || Unexpected(Quote(text), error);
    }
    const absl::StatusOr<int64_t> value = ParseWholeNumber(text);
    return value.ok() ? Number(*value, error) : Fail(value.status(), error);
  }

  bool Number(int64_t value, Error& error) {
    if (next_ == kNumber) {
      row_.push_back(value);
      return row_.size() <= solver::kMaxEdgeCosts ||
             Fail(BadInput("it is past the limit of ", solver::kMaxEdgeCosts, " numbers"), error);
    }
    if (next_ == kLimit) problem_.limit = value;
    return next_ == kLimit || next_ == kIgnored || Unexpected("a number", error);
  }

  bool Unexpected(std::string_view found, Error& error) {
    std::string_view wanted = "an object";
    if (next_ == kName) wanted = "a string";
    if (next_ == kLimit || next_ == kNumber) wanted = "a whole number";
    if (IsTable(next_)) wanted = "a list of lists";
    if (next_ == kRow) wanted = "a list of whole numbers";
    return Fail(BadInput("found ", found, " where ", wanted, " belongs"), error);
  }

  bool Fail(const absl::Status& status, Error& error) {
    status_ = At(Where(), status);
    error = boost::json::error::exception;
    return false;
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
  std::string text_;  // The start of a token that spans two blocks.
  std::vector<int64_t> row_;
  std::array<std::vector<int>, kRow> rows_;  // Indices into `pairs_` or `lists_`.
  std::vector<std::pair<int64_t, int64_t>> pairs_;
  solver::Interner<int64_t> lists_;
  std::vector<std::string> ignored_;
  IntegerProblem problem_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<IntegerProblem> ReadIopddl(ByteStream bytes, Warnings& warnings) {
  ByteStream text = AsUtf8(Gunzipped(std::move(bytes)));
  boost::json::basic_parser<Handler> parser(boost::json::parse_options{.max_depth = kMaxNesting});
  int64_t offset = 0;
  for (bool more = true; more;) {
    SW_ASSIGN_OR_RETURN(std::string_view block, text());
    more = !block.empty();
    if (offset == 0 && !more) return BadInput("the file is empty");
    if (offset == 0 && block.starts_with(kGitLfsPointer)) return GitLfsPointerError();
    if (offset + std::ssize(block) > kMaxProblemBytes) {
      return BadInput("the problem is over the limit of 4 GiB once decompressed");
    }
    boost::system::error_code error;
    const size_t used =
        parser.done() ? 0 : parser.write_some(more, block.data(), block.size(), error);
    SW_RETURN_IF_ERROR(parser.handler().status());
    if (!error && block.find_first_not_of(" \t\r\n", used) != std::string_view::npos) {
      error = boost::json::error::extra_data;
    }
    if (error == boost::json::error::too_deep) {
      return BadInput("the nesting is deeper than the limit of ", kMaxNesting);
    }
    if (error) {
      return BadInput(parser.handler().Where(), ": not valid JSON at byte ", offset + used, ": ",
                      error.message());
    }
    offset += std::ssize(block);
  }
  return std::move(parser.handler()).Finish(warnings);
}

}  // namespace shardwright
