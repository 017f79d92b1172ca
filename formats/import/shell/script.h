// What a shell script would do, as far as its text tells. Nothing is ever executed.
//
// The script is taken to start with no arguments, so `${1:-2}` and `${TP:-2}` are 2. What cannot be
// known, such as `$1` alone or a program's output, becomes a mark in the text, which passes through
// variables like any other. Where a condition is unknown both branches are followed, and what they
// leave differently becomes a mark too.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright::shell {

// What a mark stands for. It holds nothing of the script but a variable's name.
struct Unknown {
  int line = 0;
  std::string cause;     // Such as "$TP, which the script does not set".
  std::string variable;  // If that is unset.
  // If branches disagree, what each leaves. These are the script's own text.
  std::vector<std::string> alternatives;
};

struct Command {
  int line = 0;
  std::vector<std::string> words;
};

// The files beside a script or a config.
struct Folder {
  // A relative path may also start from a folder above, since the job is started from one of those.
  std::optional<std::string> Read(std::string_view name);

  std::filesystem::path path;
  std::map<std::string, std::string> read;  // So far, by absolute path.
};

struct Script {
  // The first in `text`, if it has a mark.
  const Unknown* UnknownIn(std::string_view text) const;

  // The contents of a file that the script writes, or that lies beside it.
  std::optional<std::string> File(std::string_view path) const;

  Folder* folder = nullptr;
  std::vector<Command> commands;             // The programs that it may start, in order.
  std::vector<std::string> values;           // Its variables' words, in the order of assignment.
  std::map<std::string, std::string> files;  // Those that it writes, for File().
  std::vector<Unknown> unknowns;
};

// With Unix line ends, without marks, and without blanks after a backslash that ends a line.
std::string Normalized(std::string_view text);

// Where the first mark starts, and its length. Both are the text's size and 0 if there is none.
std::pair<size_t, size_t> FindMark(std::string_view text);

// It follows the scripts in `folder` that this one sources or starts. The result points to that.
absl::StatusOr<Script> Follow(std::string_view text, Folder& folder,
                              const std::map<std::string, std::string>& environment);

}  // namespace shardwright::shell
