#include "formats/export/iopddl/write.h"

#include <boost/json/serialize.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace shardwright {
namespace {

class Writer {
 public:
  explicit Writer(const solver::IntegerProblem& problem)
      : problem_(&problem), texts_(problem.lists.size()) {}

  absl::StatusOr<std::string_view> operator()() {
    constexpr size_t kBlockBytes = 1 << 18;
    block_.clear();
    while (section_ != kDone && block_.size() < kBlockBytes) {
      if (row_ == 0) absl::StrAppend(&block_, Heading());
      if (row_ < RowCount()) absl::StrAppend(&block_, row_ > 0 ? ",\n[" : "\n[", Row(), "]");
      if (++row_ < RowCount()) continue;
      section_ = static_cast<Section>(section_ + 1);
      row_ = 0;
    }
    return block_;
  }

 private:
  enum Section : uint8_t { kIntervals, kNodeCosts, kUsages, kEnds, kEdgeCosts, kClosing, kDone };

  size_t RowCount() const {
    if (section_ == kClosing) return 0;
    return section_ < kEnds ? problem_->nodes.size() : problem_->edges.size();
  }

  std::string Heading() const {
    switch (section_) {
      case kIntervals:
        return absl::StrCat(
            R"({"problem": {"name": )", boost::json::serialize(Printable(problem_->name)),
            problem_->limit ? absl::StrCat(R"(, "usage_limit": )", *problem_->limit) : "",
            R"(, "nodes": {"intervals": [)");
      case kNodeCosts:
        return R"(], "costs": [)";
      case kUsages:
        return R"(], "usages": [)";
      case kEnds:
        return R"(]}, "edges": {"nodes": [)";
      case kEdgeCosts:
        return R"(], "costs": [)";
      default:
        return "]}}}\n";
    }
  }

  std::string Row() {
    if (section_ < kEnds) {
      const solver::IntegerProblem::Node& node = problem_->nodes[row_];
      if (section_ == kIntervals) return absl::StrCat(node.begin, ",", node.end);
      return List(section_ == kUsages ? node.usages : node.costs);
    }
    const solver::IntegerProblem::Edge& edge = problem_->edges[row_];
    return section_ == kEnds ? absl::StrCat(edge.row, ",", edge.column) : List(edge.costs);
  }

  const std::string& List(int list) {
    if (texts_[list].empty()) texts_[list] = absl::StrJoin(problem_->lists[list], ",");
    return texts_[list];
  }

  const solver::IntegerProblem* problem_;
  std::vector<std::string> texts_;  // By list.
  std::string block_;
  Section section_ = kIntervals;
  size_t row_ = 0;
};

}  // namespace

ByteStream WriteIopddl(const solver::IntegerProblem& problem) { return Writer(problem); }

}  // namespace shardwright
