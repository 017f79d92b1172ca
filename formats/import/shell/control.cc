// Lists, branches, loops and pipes.
#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "formats/import/shell/interpreter.h"

namespace shardwright::shell {
namespace {

// Of the whole words that two texts start with.
size_t SharedLength(std::string_view a, std::string_view b) {
  size_t size = std::ranges::mismatch(a, b).in1 - a.begin();
  const auto breaks = [&](std::string_view text) {
    return size == text.size() || absl::ascii_isspace(text[size]);
  };
  while (size > 0 && !(breaks(a) && breaks(b))) --size;
  return size;
}

}  // namespace

Interpreter::Truth Interpreter::Execute(const Node& node) {
  if (depth_ > kMaxNesting) Spend(kMostWork);
  if (!Spend(0) || Stopped()) return {};
  ++depth_;
  if (node.line > 0) line_ = calling_line_ > 0 ? calling_line_ : node.line;
  Truth result;
  const auto with_output = [&] {
    if (!node.output) {
      result = ExecuteBare(node);
      return;
    }
    const std::string file = FileVariable(ExpandToText(*node.output));
    const std::string text = OutputOf([&] { result = ExecuteBare(node); });
    const Fields* earlier = node.appends ? Find(file) : nullptr;
    Set(file, {(earlier != nullptr ? absl::StrJoin(*earlier, "") : "") + text});
  };
  if (const Input* input = node.input.get(); input == nullptr) {
    with_output();
  } else if (input->kind == Input::kLiteral) {
    With(kInput, Fields{input->body.text}, with_output);
  } else {
    const bool word = input->kind == Input::kWord;
    With(kInput, Fields{word ? ExpandToText(input->body) : ExpandDocument(input->body)},
         with_output);
  }
  --depth_;
  return result;
}

Interpreter::Truth Interpreter::ExecuteBare(const Node& node) {
  Truth result{true};
  switch (node.kind) {
    case Node::kSimple:
      return ExecuteSimple(node);
    case Node::kList:
      for (const Node& child : node.children) {
        if (!Stopped()) result = Execute(child);
      }
      break;
    case Node::kSubshell:
      return InSubshell([&] { return Execute(node.children[0]); });
    case Node::kPipe:
      return ExecutePipe(node);
    case Node::kAnd:
    case Node::kOr:
      return ExecuteChain(node);
    case Node::kNot:
      result = Execute(node.children[0]);
      if (result.value) result.value = !*result.value;
      break;
    case Node::kIf:
      return Branch(
          Execute(node.children[0]), node.line, [&] { return Execute(node.children[1]); },
          [&] { return Execute(node.children[2]); });
    case Node::kCase:
      return ExecuteCase(node, ExpandToText(node.words[0]), 0);
    case Node::kFor:
      ExecuteFor(node);
      break;
    case Node::kWhile:
      ExecuteWhile(node);
      break;
    case Node::kFunction:
      functions_[node.words[0].text] = std::make_shared<const Node>(node.children[0]);
      break;
    case Node::kArithmetic:
      return Compare(Calculate(ExpandDocument(node.words[0]), node.line), "!=", "0", false);
    case Node::kTest: {
      Fields words;
      for (const Word& word : node.words) words.push_back(ExpandToText(word));
      return Test(words, /*globs=*/true);
    }
  }
  return result;
}

// Text that is no script has unknown effects.
Interpreter::Truth Interpreter::ExecuteText(std::string_view text) {
  if (!Spend(text.size())) return {};
  const absl::StatusOr<Node> root = Parse(text, 1);
  if (!root.ok()) return {};
  const int earlier = std::exchange(calling_line_, line_);
  Truth result = Execute(*root);
  calling_line_ = earlier;
  return result;
}

Interpreter::Truth Interpreter::ExecuteCase(const Node& node, const std::string& subject,
                                            size_t arm) {
  for (; arm < node.children.size(); ++arm) {
    Truth matches{false};
    for (const Word& pattern : node.children[arm].words) {
      Truth own = Compare(subject, "==", ExpandToText(pattern), /*globs=*/true);
      if (matches.value != true && own.value != false) matches = std::move(own);
    }
    if (matches.value == false) continue;
    const auto run = [&] {
      size_t next = arm + 1;
      Truth result = Execute(node.children[arm]);
      const auto goes_on = [&](Node::Ending ending) {
        return next < node.children.size() && node.children[next - 1].ending == ending &&
               !Stopped();
      };
      while (goes_on(Node::kFallsThrough)) result = Execute(node.children[next++]);
      if (!goes_on(Node::kTestsOn)) return result;
      ++depth_;
      ExecuteCase(node, subject, next);
      --depth_;
      return Truth();
    };
    return Branch({matches.value}, node.line, run,
                  [&] { return ExecuteCase(node, subject, arm + 1); });
  }
  return {true};
}

Interpreter::Truth Interpreter::ExecuteChain(const Node& node) {
  const bool goes_on = node.kind == Node::kAnd;
  Truth first = Execute(node.children[0]);
  if (first.value) first.value = *first.value == goes_on;
  return Branch(
      first, node.line, [&] { return Execute(node.children[1]); }, [&] { return Truth{!goes_on}; });
}

Interpreter::Truth Interpreter::ExecutePipe(const Node& node) {
  Truth result;
  std::string text;
  for (const Node& child : node.children) {
    With(kInput, Fields{text},
         [&] { text = OutputOf([&] { result = InSubshell([&] { return Execute(child); }); }); });
  }
  Print(text);
  return result;
}

bool Interpreter::EndsLoop() {
  const bool ends = state_.flow != Flow::kContinue && Stopped();
  if (state_.flow == Flow::kContinue || state_.flow == Flow::kBreak) state_.flow = Flow::kNext;
  return ends;
}

void Interpreter::ExecuteFor(const Node& node) {
  const auto body = [&] { return Execute(node.children[0]); };
  if (node.words.empty() || node.words[0].text.empty()) {
    Branch({}, node.line, body, [] { return Truth(); });
    EndsLoop();
    return;
  }
  for (size_t i = 1; i < node.words.size(); ++i) {
    for (const std::string& value : Expand(node.words[i])) {
      const std::string reference = kReferencePrefix + node.words[0].text;
      Set(Find(reference) != nullptr ? reference : node.words[0].text, {value});
      Branch(HasMark(value) ? Truth() : Truth{true}, node.line, body, [] { return Truth(); });
      if (EndsLoop()) return;
    }
  }
}

// A loop that restarts a job may never end.
void Interpreter::ExecuteWhile(const Node& node) {
  constexpr int kMostRounds = 100;
  for (int round = 1;; ++round) {
    Truth condition = Execute(node.children[0]);
    if (round == kMostRounds) condition = {};
    Branch(condition, node.line, [&] { return Execute(node.children[1]); }, [] { return Truth(); });
    if (EndsLoop() || condition.value != true) return;
  }
}

Interpreter::Truth Interpreter::Branch(const Truth& condition, int line,
                                       absl::FunctionRef<Truth()> yes,
                                       absl::FunctionRef<Truth()> no) {
  if (condition.value) return *condition.value ? yes() : no();
  if (open_branches_ > kMaxNesting) Spend(kMostWork);
  for (const auto& [name, variable] : state_.variables) {
    for (const std::string& item : variable.items) Spend(item.size());
  }
  if (Stopped()) return {};
  ++open_branches_;
  State other = state_;
  const Truth first = yes();
  std::swap(other, state_);
  const Truth second = no();
  --open_branches_;
  Merge(std::move(other), line, condition.unset);
  return first.value == second.value ? first : Truth();
}

// A branch that exits leaves nothing. One that sets the very variable that was tested gives it a
// default, as `${TP:=2}` does.
void Interpreter::Merge(State other, int line, const std::string& unset) {
  if (state_.flow == Flow::kExit) state_ = std::exchange(other, {.flow = Flow::kExit});
  if (other.flow == Flow::kExit) return;
  state_.flow = std::min(state_.flow, other.flow);
  const auto missing = [&](const std::string& name, const Variable& present) {
    if (name == unset) return present;
    return Variable{absl::ascii_isalpha(name[0]) ? Fields{Unset(name, line)} : Fields{}};
  };
  for (const auto& [name, own] : other.variables) {
    if (!state_.variables.contains(name)) state_.variables[name] = missing(name, own);
  }
  for (auto& [name, own] : state_.variables) {
    const auto found = other.variables.find(name);
    const Variable theirs = found != other.variables.end() ? found->second : missing(name, own);
    if (theirs.items == own.items) continue;
    // A file that is written only if it is missing has those contents either way.
    if (name[0] == kFilePrefix && (own.items.empty() || theirs.items.empty())) {
      if (own.items.empty()) own = theirs;
      continue;
    }
    own = {Either(theirs.items, own.items, line), ++assignments_};
  }
}

Interpreter::Fields Interpreter::Either(const Fields& first, const Fields& second, int line) {
  const auto [own, other] = std::ranges::mismatch(first, second);
  Fields both(first.begin(), own);
  const std::string a = absl::StrJoin(own, first.end(), " ");
  const std::string b = absl::StrJoin(other, second.end(), " ");
  const size_t shared = SharedLength(a, b);
  Spend(a.size() + b.size());
  both.push_back(absl::StrCat(a.substr(0, shared), shared > 0 ? " " : "",
                              Mark({.line = line,
                                    .cause = "a condition that is known only when the script runs",
                                    .alternatives = {a.substr(shared), b.substr(shared)}})));
  return both;
}

Interpreter::Truth Interpreter::InSubshell(absl::FunctionRef<Truth()> body) {
  for (const auto& [name, variable] : state_.variables) {
    for (const std::string& item : variable.items) Spend(item.size());
  }
  if (Stopped()) return {};
  State outer = state_;
  Truth result = body();
  for (auto& [name, variable] : state_.variables) {
    if (name[0] == kFilePrefix || name == kOutput) outer.variables[name] = std::move(variable);
  }
  state_ = std::move(outer);
  return result;
}

std::string Interpreter::OutputOf(absl::FunctionRef<void()> body) {
  std::string text;
  With(kOutput, Fields{""}, [&] {
    body();
    if (const Fields* printed = Find(kOutput)) text = absl::StrJoin(*printed, "");
  });
  return text;
}

void Interpreter::With(const std::string& name, std::optional<Fields> items,
                       absl::FunctionRef<void()> body) {
  auto earlier = state_.variables.extract(name);
  if (items) Set(name, *std::move(items));
  body();
  state_.variables.erase(name);
  state_.variables.insert(std::move(earlier));
}

}  // namespace shardwright::shell
