#include <algorithm>
#include <ranges>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "formats/import/paddle/import.h"
#include "formats/import/paddle/slots.h"

namespace shardwright {
namespace {

using Names = absl::flat_hash_set<std::string>;

constexpr std::string_view kAdams[] = {"adam", "adamw", "merged_adam", "fused_adam"};
constexpr std::string_view kOtherOptimizers[] = {
    "sgd",     "momentum", "merged_momentum", "lamb", "lars_momentum", "adagrad",
    "rmsprop", "adadelta", "adamax",          "ftrl", "nadam",         "radam"};
constexpr std::string_view kMetrics[] = {"accuracy", "auc", "print"};
// They read only their input's shape.
constexpr std::string_view kShapeReaders[] = {"shape", "fill_any_like", "fill_zeros_like",
                                              "fill_constant_batch_size_like"};

bool IsOneOf(const PaddleOp& op, absl::Span<const std::string_view> types) {
  return std::ranges::count(types, op.type) > 0;
}

auto All(const Slots& slots) { return slots | std::views::values | std::views::join; }

bool AnyIn(const Slots& slots, const Names& names) {
  return std::ranges::any_of(All(slots), [&](const auto& name) { return names.contains(name); });
}

void AddAll(const Slots& slots, Names& names) {
  for (const std::string& name : All(slots)) names.insert(name);
}

void DropBackward(PaddleProgram& program, Warnings& warnings) {
  const auto other = std::ranges::find_if(
      program.ops, [](const PaddleOp& op) { return IsOneOf(op, kOtherOptimizers); });
  if (other != program.ops.end()) {
    warnings.push_back(absl::StrCat("the program's optimizer is ", other->type,
                                    ", but the plan is for that of --optimizer, by default AdamW"));
  }
  Names later;
  for (PaddleOp& op : program.ops) {
    const auto is_gradient = [](const std::string& name) {
      return absl::StrContains(name, "@GRAD");
    };
    const auto is_loss_scale = [&](const std::string& name) {
      return name.starts_with("loss_scaling") && program.variables.at(name).stored;
    };
    op.backward |= std::ranges::any_of(All(op.inputs), is_loss_scale);
    op.backward |= IsOneOf(op, kAdams) || IsOneOf(op, kOtherOptimizers) ||
                   AnyIn(op.inputs, later) || std::ranges::any_of(All(op.outputs), is_gradient);
    if (op.backward) AddAll(op.outputs, later);
  }
  std::erase_if(program.ops, std::mem_fn(&PaddleOp::backward));
  std::erase_if(program.fetched, [&](const std::string& name) { return later.contains(name); });
}

// By operator: the values of its results depend on what is fed.
std::vector<bool> FollowData(const PaddleProgram& program) {
  Names fed;
  for (const auto& [name, variable] : program.variables) {
    if (!variable.stored) fed.insert(name);
  }
  std::vector<bool> follows;
  for (const PaddleOp& op : program.ops) {
    follows.push_back(AnyIn(op.inputs, fed) && !IsOneOf(op, kShapeReaders));
    if (follows.back()) continue;
    for (const std::string& name : All(op.outputs)) fed.erase(name);
  }
  return follows;
}

// What an operator is run for.
std::vector<std::string> MainResults(const PaddleOp& op) {
  const std::string_view usual = SplitWords(SlotsOf(op.type).outputs)[0];
  for (const std::string_view slot : {usual, std::string_view("Y"), std::string_view("Loss")}) {
    if (const auto found = op.outputs.find(slot); found != op.outputs.end()) return found->second;
  }
  return op.outputs.empty() ? std::vector<std::string>() : op.outputs.begin()->second;
}

// The seed of a backward pass reads the loss too, but does not follow the data.
std::vector<std::string> Unread(const PaddleProgram& program) {
  const std::vector<bool> follows = FollowData(program);
  const bool any_data = std::ranges::count(follows, true) > 0;
  Names read;
  std::vector<std::string> ends;
  for (size_t i = program.ops.size(); i-- > 0;) {
    const PaddleOp& op = program.ops[i];
    if (!AnyIn(op.outputs, read)) {
      if ((any_data && !follows[i]) || op.type == "print") continue;
      if (!IsOneOf(op, kMetrics)) {
        std::ranges::reverse_copy(MainResults(op), std::back_inserter(ends));
      }
    }
    AddAll(op.inputs, read);
  }
  std::ranges::reverse(ends);
  return ends;
}

}  // namespace

void KeepForwardPart(PaddleProgram& program, Warnings& warnings) {
  DropBackward(program, warnings);
  if (program.fetched.empty()) program.fetched = Unread(program);
  Names needed(program.fetched.begin(), program.fetched.end());
  std::vector<PaddleOp> kept;
  for (PaddleOp& op : std::views::reverse(program.ops)) {
    if (!AnyIn(op.outputs, needed)) continue;
    AddAll(op.inputs, needed);
    kept.push_back(std::move(op));
  }
  std::ranges::reverse(kept);
  program.ops = std::move(kept);
}

}  // namespace shardwright
