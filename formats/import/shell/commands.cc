// Simple commands: assignments, the shell's own, functions, other shells, and programs.
#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/import/shell/interpreter.h"
#include "re2/re2.h"

namespace shardwright::shell {
namespace {

bool IsAnyOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

std::string_view BaseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool IsShell(std::string_view word) { return IsAnyOf(BaseName(word), {"bash", "sh", "zsh"}); }

bool IsName(std::string_view word) {
  static const RE2 kName(R"([A-Za-z_]\w*)");
  return RE2::FullMatch(word, kName);
}

bool NamesProgram(std::string_view word) {
  static const RE2 kProgram(R"(\.py\b|\btorchrun\b)", RE2::Latin1);
  return RE2::PartialMatch(word, kProgram);
}

}  // namespace

bool Interpreter::Assign(const Word& word) {
  static const RE2 kTarget(R"(([A-Za-z_]\w*)(?:\[([^\]]+)\])?(\+?)=)", RE2::Latin1);
  static const RE2 kKey(R"(\[([^\]]+)\]=)", RE2::Latin1);
  std::string_view value = word.text;
  std::string name, index, appends;
  if (!RE2::Consume(&value, kTarget, &name, &index, &appends)) return false;
  const auto element = [&] {
    return absl::StrCat(name, "[", ExpandToText({index, word.line}), "]");
  };
  if (!index.empty()) name = element();
  Fields added;
  const bool array = value.starts_with('(');
  for (const Word& item : array ? ParseItems(value.substr(1), word.line) : std::vector<Word>()) {
    if (std::string_view rest = item.text; RE2::Consume(&rest, kKey, &index)) {
      Set(element(), {ExpandToText({std::string(rest), item.line})});
    } else {
      std::ranges::move(Expand(item), std::back_inserter(added));
    }
  }
  if (!array) added = {ExpandToText({std::string(value), word.line})};
  Fields items = !appends.empty() && Find(name) != nullptr ? *Find(name) : Fields();
  if (array || items.empty()) {
    items.insert(items.end(), added.begin(), added.end());
  } else {
    items[0] += added[0];
  }
  Set(name, std::move(items));
  return true;
}

void Interpreter::Declare(absl::Span<const Word> words) {
  const auto has_option = [&](char letter) {
    return std::ranges::any_of(words, [&](const Word& each) {
      return each.text.starts_with('-') && absl::StrContains(each.text, letter);
    });
  };
  const bool declares = !IsAnyOf(words[0].text, {"export", "readonly"});
  const bool local = declares && !hidden_.empty() && !has_option('g');
  const bool refers = declares && has_option('n');
  const auto hide = [&](const std::string& name) {
    const auto found = state_.variables.find(name);
    const bool exists = found != state_.variables.end();
    return hidden_.back()
        .emplace(name, exists ? std::optional(found->second.items) : std::nullopt)
        .second;
  };
  for (const Word& word : words.subspan(1)) {
    const std::string name = word.text.substr(0, word.text.find_first_of("+=["));
    const bool assigns = absl::StrContains(word.text, '=');
    if (local && IsName(name)) {
      if (hide(kReferencePrefix + name)) state_.variables.erase(kReferencePrefix + name);
      if (hide(name) && !assigns) Set(name, {});
    }
    if (!refers && (Assign(word) || !assigns)) continue;
    // As in export "TP=2".
    const std::pair<std::string, std::string> sides =
        absl::StrSplit(ExpandToText(word), absl::MaxSplits('=', 1));
    if (IsName(sides.first)) Set((refers ? kReferencePrefix : "") + sides.first, {sides.second});
  }
}

Interpreter::Truth Interpreter::ExecuteSimple(const Node& node) {
  auto word = node.words.begin();
  // An assignment before a program lasts only for that.
  std::map<std::string, std::optional<Fields>> earlier;
  for (; word != node.words.end(); ++word) {
    const std::string name = word->text.substr(0, word->text.find_first_of("+=["));
    if (absl::StrContains(word->text, '=') && IsName(name)) {
      earlier.emplace(Referent(name),
                      Find(name) != nullptr ? std::optional(*Find(name)) : std::nullopt);
    }
    if (!Assign(*word)) break;
  }
  if (word == node.words.end()) return {true};
  if (IsAnyOf(word->text, {"export", "declare", "typeset", "local", "readonly"})) {
    Declare(absl::MakeConstSpan(node.words).subspan(word - node.words.begin()));
    return {true};
  }
  Fields words;
  for (; word != node.words.end(); ++word) {
    std::ranges::move(Expand(*word), std::back_inserter(words));
  }
  line_ = calling_line_ > 0 ? calling_line_ : node.line;
  Truth result{true};
  if (words.empty() || Stopped()) return result;
  if (const auto function = functions_.find(words[0]); function != functions_.end()) {
    const std::shared_ptr<const Node> body = function->second;
    result = Call(*body, words);
  } else if (const std::optional<Truth> own = Builtin(words)) {
    result = *own;
  } else if (!Prints(words)) {
    result = {};
    if (!StartsShell(words)) {
      launched_ |= std::ranges::any_of(words, NamesProgram);
      script_.commands.push_back({line_, std::move(words)});
    }
    Print(Mark({.line = line_, .cause = "a command's output"}));
  }
  for (auto& [name, items] : earlier) {
    state_.variables.erase(name);
    if (items) Set(name, *std::move(items));
  }
  return result;
}

Interpreter::Truth Interpreter::Call(const Node& body, const Fields& words) {
  Truth result;
  hidden_.emplace_back();
  With(kArguments, Fields(words.begin() + 1, words.end()), [&] { result = Execute(body); });
  if (state_.flow == Flow::kReturn) state_.flow = Flow::kNext;
  for (auto& [name, items] : hidden_.back()) {
    state_.variables.erase(name);
    if (items) state_.variables[name] = {*std::move(items), ++assignments_};
  }
  hidden_.pop_back();
  return result;
}

std::optional<Interpreter::Truth> Interpreter::Builtin(const Fields& words) {
  const std::string& name = words[0];
  const absl::Span<const std::string> rest = absl::MakeConstSpan(words).subspan(1);
  if (name == "[" || name == "test") {
    return Test(name == "[" && !rest.empty() ? rest.first(rest.size() - 1) : rest, false);
  }
  if (name == "false" || name == "getopts") return Truth{false};
  if (name == "eval") return ExecuteText(absl::StrJoin(rest, " "));
  if ((name == "source" || name == ".") && !rest.empty()) {
    const std::optional<std::string> text = Contents(rest[0]);
    if (!text) script_.commands.push_back({line_, {"source", rest[0]}});
    ExecuteText(text.value_or(""));
    if (state_.flow >= Flow::kReturn) state_.flow = Flow::kNext;
  } else if (name == "exit") {
    // A check before the launch may fail only because the script has no arguments here.
    if (launched_ || open_branches_ > 0) state_.flow = Flow::kExit;
  } else if (name == "return") {
    if (!hidden_.empty() || calling_line_ > 0) state_.flow = Flow::kReturn;
    return rest.empty() ? Truth() : Compare(rest[0], "==", "0", false);
  } else if (name == "break" || name == "continue") {
    state_.flow = name == "break" ? Flow::kBreak : Flow::kContinue;
  } else if (name == "let") {
    for (const std::string& each : rest) Calculate(each, line_);
  } else if (name == "unset") {
    for (const std::string& each : rest) {
      if (rest[0] == "-n") {
        state_.variables.erase(kReferencePrefix + each);
      } else if (IsName(each)) {
        Set(each, {});
      }
    }
  } else if (name == "shift") {
    Fields arguments = Find(kArguments) != nullptr ? *Find(kArguments) : Fields();
    size_t count = 1;
    if (!rest.empty() && !absl::SimpleAtoi(rest[0], &count)) count = arguments.size();
    arguments.erase(arguments.begin(),
                    arguments.begin() + static_cast<ptrdiff_t>(std::min(count, arguments.size())));
    Set(kArguments, std::move(arguments));
  } else if (name == "set" && !rest.empty() && rest[0] == "--") {
    Set(kArguments, {rest.begin() + 1, rest.end()});
  } else if (IsAnyOf(name, {"read", "mapfile", "readarray"}) ||
             (name == "printf" && !rest.empty() && rest[0] == "-v")) {
    const bool whole = name == "read" && std::ranges::count(rest, "-d") > 0;
    for (const std::string& each : name == "printf" ? rest.subspan(1, 1) : rest) {
      if (!IsName(each)) continue;
      Set(each, whole && Find(kInput) != nullptr
                    ? *Find(kInput)
                    : Fields{Mark({.line = line_, .cause = "what `" + name + "` gives"})});
    }
    return Truth();
  } else if (!IsAnyOf(name, {":", "true", "set", "cd", "pushd", "popd", "mkdir", "ulimit", "conda",
                             "module", "trap", "wait", "chmod"})) {
    return std::nullopt;
  }
  return Truth{true};
}

// The programs whose output follows from their arguments and their input.
bool Interpreter::Prints(const Fields& words) {
  const std::string& name = words[0];
  absl::Span<const std::string> rest = absl::MakeConstSpan(words).subspan(1);
  const Fields* piped = Find(kInput);
  const std::string unknown = Mark({.line = line_, .cause = "a command's output"});
  const std::string input = piped != nullptr ? absl::StrJoin(*piped, "") : unknown;
  if (name == "echo") {
    while (!rest.empty() && IsAnyOf(rest[0], {"-n", "-e", "-ne", "-en"})) rest.remove_prefix(1);
    Print(absl::StrJoin(rest, " ") + "\n");
  } else if (name == "printf") {
    const bool plain = rest.size() == 2 && IsAnyOf(rest[0], {"%s", "%s\\n", "%d"});
    Print(plain ? rest[1] + (rest[0].ends_with('n') ? "\n" : "") : unknown);
  } else if (name == "expr" || (name == "bc" && rest.empty())) {
    const std::string sum = name == "bc" ? input : absl::StrJoin(rest, " ");
    // These know no variables, and `bc` has a power where the shell has another operator.
    const bool plain = sum.find_first_not_of("0123456789+-*/%() \n") == std::string::npos;
    Print(plain || HasMark(sum) ? Calculate(sum, line_) : unknown);
  } else if (name == "cat" && rest.empty()) {
    Print(input);
  } else if (name == "tee") {
    for (const std::string& file : rest) Set(FileVariable(file), {input});
    Print(input);
  } else {
    return false;
  }
  return true;
}

// Follows the script that a command hands to another shell, as `srun bash -c` and `ssh` do.
bool Interpreter::StartsShell(const Fields& words) {
  const auto follow = [&](const std::string& text, size_t arguments) {
    InSubshell([&] {
      for (const std::string& word : words) {  // As after `env`.
        const std::pair<std::string, std::string> sides =
            absl::StrSplit(word, absl::MaxSplits('=', 1));
        if (IsName(sides.first) && !sides.second.empty()) Set(sides.first, {sides.second});
      }
      Set(kArguments,
          {words.begin() + static_cast<ptrdiff_t>(std::min(arguments, words.size())), words.end()});
      state_.variables.erase(kInput);
      return ExecuteText(text);
    });
    return true;
  };
  const bool submits = IsAnyOf(BaseName(words[0]), {"srun", "sbatch", "mpirun", "ssh", "exec"});
  bool after_shell = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (after_shell && i + 1 < words.size() && word.starts_with('-') && !word.starts_with("--") &&
        word.ends_with('c')) {
      return follow(words[i + 1], i + 3);
    }
    if (NamesProgram(word)) {
      return absl::StrContains(word, " --") &&
             follow(std::string(absl::StripPrefix(word, "--wrap=")), words.size());
    }
    const bool is_script =
        word.ends_with(".sh") || word.ends_with(".slurm") || word.ends_with(".sbatch") ||
        ((i == 0 || IsShell(words[i - 1])) && Find(FileVariable(word)) != nullptr);
    if (is_script && (i == 0 || after_shell || submits)) {
      if (const std::optional<std::string> text = Contents(word)) return follow(*text, i + 1);
    }
    after_shell |= IsShell(word);
  }
  const Fields* input = Find(kInput);
  return input != nullptr && (after_shell || submits) &&
         follow(absl::StrJoin(*input, ""), words.size());
}

std::optional<std::string> Interpreter::Contents(const std::string& path) {
  constexpr size_t kLookUp = 1 << 14;
  if (const Fields* written = Find(FileVariable(path))) return absl::StrJoin(*written, "");
  return Spend(kLookUp) ? script_.File(path) : std::nullopt;
}

// Output that nothing captures is dropped.
void Interpreter::Print(std::string_view text) {
  const Fields* printed = Find(kOutput);
  if (printed != nullptr) Set(kOutput, {absl::StrCat(absl::StrJoin(*printed, ""), text)});
}

}  // namespace shardwright::shell
