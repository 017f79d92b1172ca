#include "service/flags/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "service/flags/verb.h"

namespace shardwright {
namespace {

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

std::string UsageHint(const CLI::App& app) {
  if (const std::vector<CLI::App*> given = app.get_subcommands(); !given.empty()) {
    return "See `shardwright " + given[0]->get_name() + " --help`.";
  }
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands(nullptr)) {
    if (!verb->get_group().empty()) verbs.push_back(verb->get_name());
  }
  return "The verbs are " + absl::StrJoin(verbs, ", ") + "; see `shardwright --help`.";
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
      "`shardwright VERB --help` lists a verb's flags.\n\nExit codes: 0 done, 1 internal error, 2 "
      "bad input or usage, 3 no plan fits,\n4 the server could not be reached or refused the "
      "call.");
  app.require_subcommand(0, 1);
  const Grammar grammar = DefineVerbs(arguments);
  for (const Verb& verb : grammar) {
    CLI::App* parser = app.add_subcommand(verb.name, verb.summary);
    parser->footer("Example:\n  shardwright " + verb.name + " " + verb.example);
    parser->callback([&] { arguments.verb = verb.name; });
    for (const VerbFlag& flag : verb.flags) AddToParser(flag, *parser);
  }
  const CLI::App* list_flags = app.add_subcommand("list-flags")->group("");  // Hidden.
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return kExitDone;
  } catch (const CLI::ParseError& error) {
    std::cerr << "error: " << Printable(error.what()) << "\n" << UsageHint(app) << "\n";
    return kExitBadInput;
  }
  if (list_flags->parsed()) {
    ListFlags(app);
    return kExitDone;
  }
  if (!arguments.verb.empty()) return arguments;
  std::cerr << app.help();
  return kExitBadInput;
}

}  // namespace shardwright
