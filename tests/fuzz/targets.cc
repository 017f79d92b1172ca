#include "tests/fuzz/targets.h"

#include <fstream>
#include <memory>

#include "formats/import/readers.h"

namespace shardwright::fuzz {

CallLimits BriefLimits() {
  constexpr int kPolls = 100;
  CallLimits limits;
  limits.hurried = [polls = std::make_shared<int>(0)] { return ++*polls > kPolls; };
  return limits;
}

std::string AsFile(std::string_view input) {
  std::ofstream("input", std::ios::binary) << input;
  return "input";
}

std::string AsUtf16(std::string_view ascii) {
  std::string wide = "\xFF\xFE";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

const v1::Graph& KnownGraph(std::string_view name) {
  static const std::vector<v1::Graph> graphs = {
      ReadModel("mlp.json").value(), ReadModel("perceptron.onnx").value(),
      ReadModel("gpt2.json").value(), ReadModel("mixtral.json").value()};
  for (const v1::Graph& graph : graphs) {
    if (graph.name() == name) return graph;
  }
  return graphs[0];
}

}  // namespace shardwright::fuzz
