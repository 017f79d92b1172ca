// How Megatron's flags share the layers among a pipeline's stages.
#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "formats/import/trainers/setup.h"
#include "re2/re2.h"
#include "strategy/baselines/conventional.h"

namespace shardwright::trainers {
namespace {

constexpr std::string_view kStageLayout = "pipeline-model-parallel-layout";
constexpr std::string_view kHybridPattern = "hybrid-layer-pattern";
constexpr std::string_view kLayersOfStage = "num-layers-per-virtual-pipeline-stage";
constexpr std::string_view kStagesOfRank =
    "num-virtual-stages-per-pipeline-rank|virtual-pipeline-model-parallel-size";

// By stage, from such as "Et*3|(tt|)*29,m|L". Nothing if it is malformed.
std::vector<int> LayersOfLayout(std::string text) {
  static const RE2 kGroup(R"(\(([^()]+)\)\*(\d+))", RE2::Latin1);
  static const RE2 kLetter(R"((.)\*(\d+))", RE2::Latin1);
  // A log may have it as lists of words.
  text = absl::StrReplaceAll(
      text, {{"embedding", "E"}, {"decoder", "t"}, {"mtp", "m"}, {"loss", "L"}, {"],", "|"}});
  std::erase_if(text, [](char c) { return absl::StrContains(", '\"\\[]", c); });
  for (const RE2* repeat : {&kGroup, &kLetter}) {
    std::string whole;
    std::string_view rest = text;
    std::string_view part;
    for (int count = 0; RE2::PartialMatch(rest, *repeat, &part, &count);) {
      if (SaturatingProduct(std::ssize(part), count) > kMaxOperators - std::ssize(whole)) return {};
      whole += rest.substr(0, part.data() - rest.data() - (repeat == &kGroup ? 1 : 0));
      for (int i = 0; i < count; ++i) whole += part;
      RE2::FindAndConsume(&rest, *repeat);
    }
    text = absl::StrCat(whole, rest);
  }
  if (text.find_first_not_of("EtmL|") != std::string::npos) return {};
  std::vector<int> layers;
  for (const std::string_view stage : absl::StrSplit(text, '|')) {
    layers.push_back(static_cast<int>(std::ranges::count(stage, 't')));
  }
  return layers;
}

std::vector<int> ReadStageLayout(const Setting& setting, int64_t pp, Setup& setup) {
  std::vector<int> layers = LayersOfLayout(absl::StrJoin(setting.values, ","));
  if (layers.empty() || std::ssize(layers) % pp != 0) {
    setup.Refuse(setting,
                 absl::StrCat("E, t, m and L, in a multiple of ", pp, " stages parted by |"));
    return {};
  }
  setup.layout.vpp = std::ssize(layers) / pp;
  return layers;
}

// From such as "MEM*|M-ME/*E", where a letter is a layer. Those after a '/' predict further tokens.
std::vector<int> ReadHybridStages(const Setting& setting, int64_t pp, Setup& setup) {
  const std::string pattern = absl::StrJoin(setting.values, "");
  std::vector<int> layers;
  for (const std::string_view stage : absl::StrSplit(pattern, '|')) {
    layers.push_back(static_cast<int>(std::ssize(stage) - std::ranges::count(stage, '/')));
  }
  if (std::ssize(layers) % pp != 0) {
    setup.Refuse(setting, absl::StrCat("a multiple of ", pp, " stages parted by |"));
    return {};
  }
  setup.layout.vpp = std::ssize(layers) / pp;
  return layers;
}

// The first and the last rank may have counts of their own, or else the embedding and the loss may
// each count as a layer. Nothing if all stages are alike.
std::vector<int> ReadStageCounts(int64_t layers, int64_t pp, Setup& setup) {
  const Settings& flags = setup.megatron;
  const auto first =
      setup.Count(flags, "decoder-first-pipeline-num-layers|num-layers-in-first-pipeline-stage",
                  "stage_layers", 0);
  const auto last =
      setup.Count(flags, "decoder-last-pipeline-num-layers|num-layers-in-last-pipeline-stage",
                  "stage_layers", 0);
  const bool both_ends = absl::StrContains(flags.Value("pp-partition-method"), "embed");
  const int embedding =
      both_ends || setup.On(flags, "account-for-embedding-in-pipeline-split", "stage_layers");
  const int loss =
      both_ends || setup.On(flags, "account-for-loss-in-pipeline-split", "stage_layers");
  const auto each = setup.Count(flags, kLayersOfStage, "vpp");
  setup.layout.vpp = setup.Count(flags, kStagesOfRank, "vpp");
  const bool uneven = first || last || embedding + loss > 0;
  if (layers < 1 || layers > kMaxOperators) {
    if (uneven || each) setup.Fail("its stages need the number of layers; add --num-layers to it");
    return {};
  }
  const int64_t units = layers + embedding + loss;
  if (each && !setup.layout.vpp) {
    if (units % SaturatingProduct(pp, *each) == 0) {
      setup.layout.vpp = units / pp / *each;
    } else if (!setup.Gives("vpp")) {
      setup.Fail(Printable(flags.Find(kLayersOfStage)->name), " is ", *each,
                 ", which does not share ", units, " layers evenly among pp=", pp,
                 " ranks; change it, or give --layout with vpp");
    }
  }
  const int64_t vpp = setup.LayoutInForce().vpp.value_or(1);
  if (!uneven || SaturatingProduct(pp, vpp) > units + 2) return {};
  const int64_t middle = pp - (first ? 1 : 0) - (last ? 1 : 0);
  const int64_t left = units - first.value_or(0) - last.value_or(0);
  std::vector<int> stages;
  int64_t sum = 0;
  for (int64_t stage = 0; stage < pp * vpp && left >= 0; ++stage) {
    int64_t of_rank = left / std::max<int64_t>(middle, 1);
    if (stage % pp == 0) of_rank = first.value_or(of_rank);
    if (stage % pp == pp - 1) of_rank = last.value_or(of_rank);
    sum += stages.emplace_back(static_cast<int>(of_rank / vpp));
  }
  if (sum != units) {
    setup.Fail("its flags for the first and the last stage do not share ", layers,
               " layers evenly ", "among the other stages of pp=", pp,
               "; change them, or give --layout with stage_layers");
    return {};
  }
  stages.front() -= embedding;
  stages.back() -= loss;
  return stages;
}

}  // namespace

void ReadMegatronStages(int64_t layers, Setup& setup) {
  const Settings& flags = setup.megatron;
  if (layers < 1) layers = setup.Count(flags, "num-layers", "").value_or(0);
  const int64_t pp = setup.LayoutInForce().pp.value_or(1);
  std::vector<int> stages = setup.LayoutInForce().stage_layers;
  const std::string pattern = flags.Value(kHybridPattern);
  if (pp > 1 && stages.empty() && absl::StrContains(pattern, '|')) {
    stages = ReadHybridStages(*flags.Find(kHybridPattern), pp, setup);
    layers = std::accumulate(stages.begin(), stages.end(), int64_t{0});
  } else if (pp > 1 && stages.empty()) {
    const Setting* layout = setup.Known(flags, kStageLayout, "stage_layers");
    stages = layout != nullptr ? ReadStageLayout(*layout, pp, setup)
                               : ReadStageCounts(layers, pp, setup);
    // Megatron counts the layers of multi-token prediction apart, and keeps them with the loss.
    const int ahead = setup.OptionsInForce().mtp();
    const int64_t count = SaturatingProduct(pp, setup.LayoutInForce().vpp.value_or(1));
    if (ahead > 0 && pattern.empty() && layers > 0 && layers <= kMaxOperators &&
        count <= layers + 2) {
      if (stages.empty()) stages = EvenLayers(static_cast<int>(layers), static_cast<int>(count));
      stages.back() += ahead;
      layers += ahead;
    }
  } else if (pp > 1 && std::ssize(stages) % pp == 0) {
    setup.layout.vpp = std::ssize(stages) / pp;
  }
  const int64_t vpp = setup.LayoutInForce().vpp.value_or(1);
  const int64_t count = SaturatingProduct(pp, vpp);
  if (std::ssize(stages) != count ||
      (layers <= kMaxOperators && count <= layers + 2 &&
       stages == EvenLayers(static_cast<int>(layers), static_cast<int>(count)))) {
    stages.clear();
  }
  setup.layout.stage_layers = stages;
  const int64_t most = stages.empty() ? CeilDiv(layers, count) : std::ranges::max(stages);
  if (layers > 0 && setup.layout.recompute_layers >= most) setup.layout.recompute_layers.reset();
  if (vpp > 1 && !setup.On(flags, "no-overlap-p2p-communication", "overlap") &&
      setup.Switch(flags, "overlap-p2p-comm|overlap-p2p-communication", "overlap") != false) {
    const int64_t others = setup.layout.overlap.value_or(0);
    setup.SetKey("overlap", "pp");
    setup.layout.overlap = setup.layout.overlap.value_or(0) | others;
  }
}

}  // namespace shardwright::trainers
