#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "formats/report/report.h"
#include "formats/text/plan_terms.h"

namespace shardwright {
namespace {

// Graphviz reads backslashes and HTML's entities in a label.
std::string Label(const std::vector<std::string>& lines) {
  const auto escape = [](std::string* out, const std::string& line) {
    *out += absl::StrReplaceAll(Printable(line), {{"\\", "\\\\"}, {"\"", "\\\""}, {"&", "&amp;"}});
  };
  return absl::StrCat("label=\"", absl::StrJoin(lines, "\\n", escape), "\"");
}

}  // namespace

std::string ToDot(const v1::Plan& plan) {
  absl::flat_hash_map<std::string_view, std::map<std::string, double>> moves;
  for (const v1::Collective& each : plan.collectives()) {
    const std::string what = absl::StrCat(Plain(v1::Collective::Kind_Name(each.kind())), " ",
                                          absl::StrJoin(each.axes(), ","));
    moves[each.tensor()][what] += each.seconds();
  }
  absl::flat_hash_map<std::string_view, std::string> node_of;
  std::map<int, std::string> stages;
  std::string sources;
  std::string edges;
  for (const v1::Parameter* weight : WeightsOf(plan)) {
    const v1::Parameter& each = *weight;
    const std::string node = absl::StrCat("t", node_of.size());
    node_of[each.name()] = node;
    absl::StrAppendFormat(&sources, "  %s [shape=cylinder, %s];\n", node,
                          Label({each.name(), Brackets(each.shape()) + " " + each.layout()}));
  }
  for (int i = 0; i < plan.operators_size(); ++i) {
    const v1::Operator& op = plan.operators(i);
    const std::string node = absl::StrCat("o", i);
    absl::StrAppendFormat(&stages[op.stage()], "  %s [%s%s];\n", node,
                          Label({op.name(), op.type()}), op.view() ? ", style=dashed" : "");
    for (const v1::TensorLayout& input : op.inputs()) {
      const auto [source, added] =
          node_of.try_emplace(input.tensor(), absl::StrCat("t", node_of.size()));
      if (added) {
        absl::StrAppendFormat(&sources, "  %s [shape=ellipse, %s];\n", source->second,
                              Label({input.tensor(), Brackets(input.shape())}));
      }
      std::vector<std::string> lines = {input.layout()};
      // Its cost stands once, on the first edge that carries it.
      const auto moved = moves.extract(input.tensor());
      if (moved) {
        for (const auto& [what, seconds] : moved.mapped()) {
          lines.push_back(absl::StrCat(what, " ", FormatSeconds(seconds)));
        }
      }
      absl::StrAppendFormat(&edges, "  %s -> %s [%s%s];\n", source->second, node, Label(lines),
                            moved ? ", color=red, fontcolor=red" : "");
    }
    for (const v1::TensorLayout& output : op.outputs()) node_of[output.tensor()] = node;
  }
  std::string text =
      absl::StrFormat("digraph plan {\n  %s;\n  labelloc=t;\n  node [shape=box];\n%s",
                      Label({Title(plan), "mesh " + FormatMesh(plan.mesh())}), sources);
  for (const auto& [stage, nodes] : stages) {
    text += plan.has_pipeline()
                ? absl::StrFormat("subgraph cluster_%d {\n  label=\"stage %d\";\n%s}\n", stage,
                                  stage, nodes)
                : nodes;
  }
  return absl::StrCat(text, edges, "}\n");
}

}  // namespace shardwright
