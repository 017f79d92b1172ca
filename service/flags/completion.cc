#include "service/flags/completion.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "service/flags/choices.h"
#include "strategy/space/layout_keys.h"

namespace shardwright {
namespace {

constexpr char kBash[] =
    R"sh(# Completion for shardwright. Load it with: source <(shardwright completion bash)

# These four add to COMPREPLY what may stand for the caller's `word`.
_shardwright_words() {
  local start=$1 each
  shift
  for each; do [[ $start$each == "$word"* ]] && COMPREPLY+=("$start$each"); done
}

_shardwright_files() {
  compopt -o filenames 2>/dev/null
  mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen "$1" -- "$word")
}

_shardwright_cluster() {
  if [[ $word =~ ^(.*[+=])?([0-9]+x){1,2} ]]; then
    _shardwright_words "${BASH_REMATCH[0]}" @DEVICES@
  else
    _shardwright_words '' local
  fi
  ((${#COMPREPLY[@]})) && [[ $word == [0-9]* ]] || _shardwright_files -f
}

_shardwright_layout() {
  local item=${word##*,}
  compopt -o nospace 2>/dev/null
  case $item in
@VALUES@    *=*) ;;
    *) _shardwright_words "${word%"$item"}" "${@/%/=}" ;;
  esac
}

_shardwright() {
  # Bash splits a word at each '='.
  local words=() word piece=
  for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ $word == = || $piece == = ]]; then words[-1]+=$word; else words+=("$word"); fi
    piece=$word
  done
  word=${words[-1]}
  local split=
  [[ $word == "$piece" ]] || split=1
  local flag=${words[-2]}
  if [[ $word == --*=* ]]; then flag=${word%%=*} word=${word#*=}; fi
  COMPREPLY=()
  if ((${#words[@]} == 2)); then
    _shardwright_words '' @VERBS@ --help --version
    return 0
  fi
  case ${words[1]}:$flag in
@FLAGS@  esac
  # Bash replaces only what follows the last '='.
  if [[ $split && $word == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#"${word%=*}="}"); fi
  return 0
}

complete -F _shardwright shardwright
)sh";

constexpr char kZsh[] = R"sh(#compdef shardwright
# Completion for shardwright. After compinit, load it with: source <(shardwright completion zsh)

_shardwright_cluster() {
  if compset -P '(*[+=]|)[0-9]##x([0-9]##x|)'; then
    compadd -M 'm:{a-z}={A-Z}' -- @DEVICES@
  else
    _alternative 'clusters:cluster:(local)' 'files:file:_files'
  fi
}

_shardwright_layout() {
  compset -P '*,'
  local item=$PREFIX
  compset -P '*[=+]'
  case $item in
@VALUES@    *=*) return 1 ;;
    *) compadd -S = -- ${(M)@:#[a-z]*} ;;
  esac
}

_shardwright() {
  if ((CURRENT == 2)); then
    local -a verbs=(
@VERBS@    )
    [[ $PREFIX == -* ]] && verbs=('--help:List the verbs' '--version:Print the version')
    _describe verb verbs
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
@FLAGS@  esac
}

if [[ $funcstack[1] == _shardwright ]]; then
  _shardwright "$@"
else
  compdef _shardwright shardwright
fi
)sh";

constexpr char kFish[] =
    R"sh(# Completion for shardwright. Load it with: shardwright completion fish | source

function __shardwright_verb
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"
end

function __shardwright_word
    string replace -r -- '^--[^=]*=' '' (commandline -ct)
end

function __shardwright_cluster
    set -l word (__shardwright_word)
    if set -l start (string match -r -- '^(?:.*[+=])?(?:\d+x){1,2}' "$word")
        printf '%s\n' "$start"{@DEVICES@}
    end
    echo local
    __fish_complete_path "$word"
end

function __shardwright_layout
    set -l word (__shardwright_word)
    set -l start (string replace -r -- '[^,=+]*$' '' "$word")
    set -l values
    switch (string replace -r -- '.*,' '' "$word")
@VALUES@        case '*=*'
        case '*'
            set values $argv=
    end
    printf '%s\n' "$start"$values
end

complete -c shardwright -e
complete -c shardwright -f
complete -c shardwright -s h -l help -d 'Print the help'
complete -c shardwright -n __shardwright_verb -l version -d 'Print the version'
@VERBS@@FLAGS@)sh";

const std::vector<std::string>& Shells() {
  static const auto* const kShells = new std::vector<std::string>{"bash", "zsh", "fish"};
  return *kShells;
}

// What may follow a flag, or stand for a positional argument.
struct Offer {
  enum Kind : uint8_t { kNothing, kWords, kFiles, kFolders, kCluster, kLayout };
  Kind kind = kNothing;
  std::string words;  // With spaces between them. Of a layout, its keys.
};

std::vector<std::string> Spellings(const VerbFlag& flag) { return absl::StrSplit(flag.names, ','); }

std::string VerbNames(const Grammar& grammar) {
  std::vector<std::string> names;
  for (const Verb& verb : grammar) {
    if (!verb.hidden()) names.push_back(verb.name);
  }
  return absl::StrJoin(names, " ");
}

Offer OfferOf(const Grammar& grammar, const VerbFlag& flag) {
  const std::string name = Spellings(flag).back();
  if (name == "VERB") return {Offer::kWords, VerbNames(grammar)};
  if (name == "SHELL") return {Offer::kWords, absl::StrJoin(Shells(), " ")};
  if (flag.positional()) return {name == "TYPE" ? Offer::kNothing : Offer::kFiles};
  if (const std::vector<std::string> choices = ChoicesOf(name); !choices.empty()) {
    return {Offer::kWords, absl::StrJoin(choices, " ")};
  }
  if (name == "--cluster") return {Offer::kCluster};
  if (flag.metavar == "DIR") return {Offer::kFolders};
  if (flag.metavar == "SPEC") {
    std::vector<std::string> keys;
    for (const LayoutKey& key : LayoutKeys()) {
      if (key.setting || name != "--settings") keys.push_back(key.name);
    }
    return {Offer::kLayout, absl::StrJoin(keys, " ")};
  }
  constexpr std::array kPaths = {"FILE", "PATH", "MODEL", "PLAN"};
  return {std::ranges::count(kPaths, flag.metavar) > 0 ? Offer::kFiles : Offer::kNothing};
}

// The first sentence, and no more than a line.
std::string Brief(std::string_view help) {
  constexpr size_t kLongest = 90;
  help = help.substr(0, help.find(". "));
  if (help.size() <= kLongest) return std::string(help);
  return absl::StrCat(help.substr(0, help.rfind(' ', kLongest)), " ...");
}

// A line of the script for each key of a layout that has a list of values.
std::string ForKeys(std::string_view line) {
  std::string lines;
  for (const LayoutKey& key : LayoutKeys()) {
    if (key.values.empty()) continue;
    lines +=
        absl::StrReplaceAll(line, {{"KEY", key.name}, {"WORDS", absl::StrJoin(key.values, " ")}});
  }
  return lines;
}

std::string BashCommand(const Offer& offer) {
  const std::array<std::string, 6> commands = {":",
                                               "_shardwright_words '' " + offer.words,
                                               "_shardwright_files -f",
                                               "_shardwright_files -d",
                                               "_shardwright_cluster",
                                               "_shardwright_layout " + offer.words};
  return commands[offer.kind];
}

std::string BashScript(const Grammar& grammar) {
  std::string cases;
  for (const Verb& verb : grammar) {
    if (verb.hidden()) continue;
    std::string names = "--help";
    Offer positional;
    for (const VerbFlag& flag : verb.flags) {
      if (flag.positional()) {
        positional = OfferOf(grammar, flag);
        continue;
      }
      absl::StrAppend(&names, " ", absl::StrJoin(Spellings(flag), " "));
      if (flag.kind == VerbFlag::kSwitch) continue;
      absl::StrAppend(&cases, "    ", verb.name, ":",
                      absl::StrJoin(Spellings(flag), " | " + verb.name + ":"), ") ",
                      BashCommand(OfferOf(grammar, flag)), " ;;\n");
    }
    const std::string flags = BashCommand({Offer::kWords, names});
    absl::StrAppend(&cases, "    ", verb.name, ":*) ",
                    positional.kind == Offer::kNothing
                        ? flags
                        : absl::StrCat("if [[ $word == -* ]]; then ", flags, "; else ",
                                       BashCommand(positional), "; fi"),
                    " ;;\n");
  }
  return absl::StrReplaceAll(
      kBash, {{"@DEVICES@", absl::StrJoin(DeviceNames(), " ")},
              {"@VALUES@",
               ForKeys("    KEY=*) _shardwright_words \"${word%\"${word##*[=+]}\"}\" WORDS ;;\n")},
              {"@VERBS@", VerbNames(grammar)},
              {"@FLAGS@", cases}});
}

std::string ZshQuoted(std::string_view text) {
  return "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
}

// In the form of _arguments.
std::string ZshSpec(const VerbFlag& flag, const std::string& spelling, const Offer& offer) {
  const std::array<std::string, 6> actions = {
      " ",         "(" + offer.words + ")", "_files",
      "_files -/", "_shardwright_cluster",  " _shardwright_layout " + offer.words};
  const std::string repeats = flag.kind == VerbFlag::kRepeatable ? "*" : "";
  if (flag.positional()) return absl::StrCat(repeats, ":", spelling, ":", actions[offer.kind]);
  const std::string help =
      absl::StrReplaceAll(Brief(flag.help), {{"[", "\\["}, {"]", "\\]"}, {"\\", "\\\\"}});
  if (flag.kind == VerbFlag::kSwitch) return absl::StrCat(spelling, "[", help, "]");
  return absl::StrCat(repeats, spelling, spelling.starts_with("--") ? "=" : "+", "[", help,
                      "]:", absl::StrReplaceAll(flag.metavar, {{":", "\\:"}}), ":",
                      actions[offer.kind]);
}

std::string ZshScript(const Grammar& grammar) {
  std::string verbs, cases;
  for (const Verb& verb : grammar) {
    if (verb.hidden()) continue;
    absl::StrAppend(&verbs, "      ", ZshQuoted(verb.name + ":" + verb.summary), "\n");
    absl::StrAppend(&cases, "    ", verb.name, ") _arguments '--help[Print the help]'");
    for (const VerbFlag& flag : verb.flags) {
      for (const std::string& spelling : Spellings(flag)) {
        absl::StrAppend(&cases, " \\\n      ",
                        ZshQuoted(ZshSpec(flag, spelling, OfferOf(grammar, flag))));
      }
    }
    cases += " ;;\n";
  }
  return absl::StrReplaceAll(
      kZsh, {{"@DEVICES@", absl::StrJoin(DeviceNames(), " ")},
             {"@VALUES@", ForKeys("    KEY=*) compadd -q -S , -r ', +' -- WORDS ;;\n")},
             {"@VERBS@", verbs},
             {"@FLAGS@", cases}});
}

std::string FishQuoted(std::string_view text) {
  return "'" + absl::StrReplaceAll(text, {{"'", "\\'"}, {"\\", "\\\\"}}) + "'";
}

std::string FishScript(const Grammar& grammar) {
  std::string verbs, flags;
  for (const Verb& verb : grammar) {
    if (verb.hidden()) continue;
    absl::StrAppend(&verbs, "complete -c shardwright -n __shardwright_verb -a ", verb.name, " -d ",
                    FishQuoted(verb.summary), "\n");
    for (const VerbFlag& flag : verb.flags) {
      const Offer offer = OfferOf(grammar, flag);
      const std::array<std::string, 6> values = {
          "-f",
          "-f -a '" + offer.words + "'",
          "-f -a '(__fish_complete_path (__shardwright_word))'",
          "-f -a '(__fish_complete_directories (__shardwright_word))'",
          "-f -a '(__shardwright_cluster)'",
          "-f -a '(__shardwright_layout " + offer.words + ")'"};
      absl::StrAppend(&flags, "complete -c shardwright -n '__shardwright_verb ", verb.name, "' ",
                      values[offer.kind]);
      if (!flag.positional()) {
        for (const std::string& each : Spellings(flag)) {
          flags += each.starts_with("--") ? " -l " + each.substr(2) : " -s " + each.substr(1);
        }
        absl::StrAppend(&flags, flag.kind == VerbFlag::kSwitch ? "" : " -r", " -d ",
                        FishQuoted(Brief(flag.help)));
      }
      flags += "\n";
    }
  }
  return absl::StrReplaceAll(
      kFish, {{"@DEVICES@", absl::StrJoin(DeviceNames(), ",")},
              {"@VALUES@", ForKeys("        case 'KEY=*'\n            set values WORDS\n")},
              {"@VERBS@", verbs},
              {"@FLAGS@", flags}});
}

}  // namespace

absl::StatusOr<std::string> CompletionScript(const Grammar& grammar, std::string_view shell) {
  if (Keyword(shell) == "bash") return BashScript(grammar);
  if (Keyword(shell) == "zsh") return ZshScript(grammar);
  if (Keyword(shell) == "fish") return FishScript(grammar);
  return BadInput("the shell is ", Quote(shell), "; use bash, zsh or fish",
                  Suggestion(shell, Shells()));
}

}  // namespace shardwright
