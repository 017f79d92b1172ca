// A verb of the command line with its flags, as data. Parsing, help and completion all read it.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "formats/proto/flags.h"
#include "service/flags/arguments.h"

namespace shardwright {

inline constexpr char kOutputGroup[] = "Output";

// A flag, or a positional argument.
struct VerbFlag {
  enum Kind : uint8_t { kSwitch, kValue, kRepeatable };

  VerbFlag& Required() {
    required = true;
    return *this;
  }
  bool positional() const { return names[0] != '-'; }

  std::string names;  // Such as "-o,--output" or "MODEL".
  Kind kind = kValue;
  std::string metavar, help, group;
  std::function<void(const std::string&)> take;  // Is called for each value that was given.
  bool required = false;
};

class Verb {
 public:
  Verb(Arguments& arguments, std::string name, std::string summary, std::string example)
      : name(std::move(name)),
        summary(std::move(summary)),
        example(std::move(example)),
        arguments_(arguments) {}

  // Only the Python package calls it.
  bool hidden() const { return summary.empty(); }

  // The heading in the help of the flags that are added from now on.
  Verb& Group(std::string group);

  VerbFlag& Add(std::string names, std::string& target, std::string metavar, std::string help);
  VerbFlag& Add(std::string names, Arguments::Text& target, std::string metavar, std::string help);
  VerbFlag& AddMany(std::string names, std::vector<std::string>& target, std::string metavar,
                    std::string help);
  void AddFlag(std::string names, bool& target, std::string help);

  // The flags that a message's fields define: all, or those that `wanted` accepts.
  template <typename Message>
  void AddOptions(const std::function<bool(const FlagField&)>& wanted = nullptr) {
    for (const FlagField& option : FlagFields(*Message::descriptor())) {
      if (!wanted || wanted(option)) AddOption(option);
    }
  }

  template <typename Message>
  void AddNamedOptions(const std::vector<std::string>& names) {
    AddOptions<Message>(
        [&](const FlagField& option) { return std::ranges::count(names, option.name) > 0; });
  }

  // Replaces the help of a flag that has been added.
  void Describe(const std::string& names, std::string help);

  // The flags that many verbs share.
  void AddModel();
  void AddCluster();
  void AddJob();
  void AddSearch(bool mesh);
  void AddThreads();
  void AddLogging();
  void AddRequest();
  void AddOutput(std::string help = "Also write the JSON to FILE, atomically");
  void AddServer();

  std::string name, summary, example;
  std::deque<VerbFlag> flags;

 private:
  VerbFlag& Append(VerbFlag flag);
  void AddOption(const FlagField& option);

  Arguments& arguments_;
  std::string group_ = "OPTIONS";
};

// Every verb, in the order of the help. Their flags write to `arguments`.
using Grammar = std::deque<Verb>;
Grammar DefineVerbs(Arguments& arguments);

}  // namespace shardwright
