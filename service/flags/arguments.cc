#include "service/flags/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "service/flags/completion.h"
#include "service/flags/verb.h"

namespace shardwright {
namespace {

constexpr char kVersion[] = "shardwright 0.2.0";

void AddToParser(const VerbFlag& flag, CLI::App& verb) {
  CLI::Option* option = nullptr;
  if (flag.kind == VerbFlag::kSwitch) {
    option = verb.add_flag_callback(flag.names, [&flag] { flag.take(""); }, flag.help);
  } else if (flag.kind == VerbFlag::kValue) {
    option = verb.add_option_function<std::string>(flag.names, flag.take, flag.help);
  } else {
    const auto take_all = [&flag](const std::vector<std::string>& texts) {
      std::ranges::for_each(texts, flag.take);
    };
    option = verb.add_option_function<std::vector<std::string>>(flag.names, take_all, flag.help);
    option->allow_extra_args(flag.positional());
  }
  if (flag.kind != VerbFlag::kSwitch) option->type_name(flag.metavar);
  option->group(flag.group)->required(flag.required);
}

// What the Python package takes as keywords: a line for each verb and flag, but for those of
// output.
void ListFlags(const CLI::App& app) {
  for (const CLI::App* verb : app.get_subcommands(nullptr)) {
    for (const CLI::Option* option : verb->get_options()) {
      if (option->get_positional() || option == verb->get_help_ptr() ||
          option->get_group() == kOutputGroup) {
        continue;
      }
      const int most = option->get_expected_max();
      const char* kind = most == 1 ? "value" : "repeatable";
      std::cout << verb->get_name() << " " << option->get_single_name() << " "
                << (most == 0 ? "switch" : kind) << "\n";
    }
  }
}

// People also shorten a name, or add words to it, as in --batch-size.
std::string SuggestName(std::string_view text, const std::vector<std::string>& known) {
  constexpr size_t kShortest = 3;
  if (std::string close = Suggestion(text, known); !close.empty()) return close;
  const std::string wanted = Keyword(text);
  std::string best;
  for (const std::string& name : known) {
    const std::string own = Keyword(name);
    if (std::min(own.size(), wanted.size()) < kShortest) continue;
    if (own.starts_with(wanted)) return Suggestion(name, known);
    if (absl::StrContains(wanted, own) && name.size() > best.size()) best = name;
  }
  return best.empty() ? "" : Suggestion(best, known);
}

std::vector<std::string> ListedVerbs(const CLI::App& app) {
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands(nullptr)) {
    if (!verb->get_group().empty()) verbs.push_back(verb->get_name());
  }
  return verbs;
}

// Empty if it has none. The parser's own error may be only what followed from it.
std::string DescribeUnknownFlag(const CLI::App& app, const CLI::App& verb) {
  for (const std::string& word : verb.remaining()) {
    if (!word.starts_with('-') || Keyword(word).empty()) continue;
    const std::string name = word.substr(0, word.find('='));
    std::vector<std::string> known, takers;
    for (const CLI::Option* option : verb.get_options()) {
      for (const std::string& each : option->get_lnames()) known.push_back("--" + each);
    }
    if (std::ranges::count(known, name) > 0) continue;  // It stood after "--".
    for (const std::string& other : ListedVerbs(app)) {
      if (app.get_subcommand(other)->get_option_no_throw(name) != nullptr) takers.push_back(other);
    }
    return "unknown flag " + Quote(name) +
           (takers.empty() ? "" : "; it is a flag of " + absl::StrJoin(takers, ", ")) +
           SuggestName(name, known);
  }
  return "";
}

ExitCode FailUsage(const CLI::App& app, std::string_view error) {
  const std::vector<CLI::App*> given = app.get_subcommands();
  const std::string unknown = DescribeUnknownFlag(app, given.empty() ? app : *given[0]);
  std::cerr << "error: " << Printable(unknown.empty() ? error : unknown) << "\n";
  if (given.empty()) {
    std::cerr << "The verbs are " << absl::StrJoin(ListedVerbs(app), ", ")
              << "; see `shardwright help`.\n";
  } else {
    std::cerr << "See `shardwright " << given[0]->get_name() << " --help`.\n";
  }
  return kExitBadInput;
}

// Without the program's name. `help VERB` is `VERB --help`.
std::vector<std::string> WordsOfCommand(int argc, char** argv) {
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (words.empty() || words[0] != "help") return words;
  words.erase(words.begin());
  words.emplace_back("--help");
  return words;
}

// The verbs that need only the grammar.
std::variant<Arguments, ExitCode> AnswerFromGrammar(const CLI::App& app, const Grammar& grammar,
                                                    const Arguments& arguments) {
  if (arguments.verb == "list-flags") {
    ListFlags(app);
  } else if (arguments.verb == "version") {
    std::cout << kVersion << "\n";
  } else if (arguments.verb == "completion") {
    const absl::StatusOr<std::string> script = CompletionScript(grammar, arguments.format);
    if (!script.ok()) return FailUsage(app, script.status().message());
    std::cout << *script;
  } else {
    return arguments;
  }
  if (std::cout.flush()) return kExitDone;
  std::cerr << "error: cannot write to standard output\n";
  return kExitBadInput;
}

}  // namespace

Arguments::Text Arguments::Option(const std::string& name) const {
  const auto found = options.find(name);
  return found == options.end() || found->second.empty() ? Text() : found->second[0];
}

std::variant<Arguments, ExitCode> ParseArguments(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Shardwright finds the fastest way to shard a model over a cluster.", "shardwright");
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(
      "`shardwright help VERB` lists a verb's flags.\n\nExit codes: 0 done, 1 internal error, 2 "
      "bad input or usage, 3 no plan fits,\n4 the server could not be reached or refused the "
      "call.");
  app.require_subcommand(0, 1);
  app.set_version_flag("-V,--version", kVersion, "Print the version");
  const Grammar grammar = DefineVerbs(arguments);
  for (const Verb& verb : grammar) {
    CLI::App* parser = app.add_subcommand(verb.name, verb.summary);
    if (verb.hidden()) parser->group("");
    parser->footer("Example:\n  shardwright " + verb.name + " " + verb.example);
    parser->callback([&] { arguments.verb = verb.name; });
    for (const VerbFlag& flag : verb.flags) AddToParser(flag, *parser);
  }
  const std::vector<std::string> words = WordsOfCommand(argc, argv);
  if (!words.empty() && !words[0].starts_with('-') &&
      std::ranges::count(grammar, words[0], &Verb::name) == 0) {
    return FailUsage(app,
                     "unknown verb " + Quote(words[0]) + SuggestName(words[0], ListedVerbs(app)));
  }
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& help) {
    app.exit(help);
    return kExitDone;
  } catch (const CLI::ParseError& error) {
    return FailUsage(app, error.what());
  }
  if (!arguments.verb.empty()) return AnswerFromGrammar(app, grammar, arguments);
  std::cerr << app.help();
  return kExitBadInput;
}

}  // namespace shardwright
