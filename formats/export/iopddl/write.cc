#include "formats/export/iopddl/write.h"

#include <boost/json/serialize.hpp>
#include <deque>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace shardwright {

ByteStream WriteIopddl(const solver::IntegerProblem& problem) {
  struct Section {
    std::string heading;
    size_t rows = 0;
    std::function<std::string(size_t)> row;
  };
  // Many rows share a list, which is spelt out only once.
  const auto texts = std::make_shared<std::vector<std::string>>(problem.lists.size());
  const auto list = [&problem, texts](int id) {
    if ((*texts)[id].empty()) (*texts)[id] = absl::StrJoin(problem.lists[id], ",");
    return (*texts)[id];
  };
  const auto& nodes = problem.nodes;
  const auto& edges = problem.edges;
  std::deque<Section> left = {
      {absl::StrCat(R"({"problem": {"name": )", boost::json::serialize(Printable(problem.name)),
                    problem.limit ? absl::StrCat(R"(, "usage_limit": )", *problem.limit) : "",
                    R"(, "nodes": {"intervals": [)"),
       nodes.size(), [&](size_t n) { return absl::StrCat(nodes[n].begin, ",", nodes[n].end); }},
      {R"(], "costs": [)", nodes.size(), [&, list](size_t n) { return list(nodes[n].costs); }},
      {R"(], "usages": [)", nodes.size(), [&, list](size_t n) { return list(nodes[n].usages); }},
      {R"(]}, "edges": {"nodes": [)", edges.size(),
       [&](size_t e) { return absl::StrCat(edges[e].row, ",", edges[e].column); }},
      {R"(], "costs": [)", edges.size(), [&, list](size_t e) { return list(edges[e].costs); }},
      {"]}}}\n"}};
  return [left = std::move(left), row = size_t{0},
          block = std::string()]() mutable -> absl::StatusOr<std::string_view> {
    constexpr size_t kBlockBytes = 1 << 18;
    block.clear();
    while (!left.empty() && block.size() < kBlockBytes) {
      const Section& section = left.front();
      if (row == 0) block += section.heading;
      if (row < section.rows) {
        absl::StrAppend(&block, row > 0 ? ",\n[" : "\n[", section.row(row), "]");
      }
      if (++row < section.rows) continue;
      left.pop_front();
      row = 0;
    }
    return block;
  };
}

}  // namespace shardwright
