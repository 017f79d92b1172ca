// A whole launch of a trainer, and the scripts and jobs that run it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

// One word of bash that stands for `text`, on one line.
std::string ShellQuote(std::string_view text);
// A string in double quotes, on one line, that JSON, YAML and Python all read as `text`.
std::string JsonQuote(std::string_view text);
// "# text\n", for bash, YAML and Python. Nothing in `text` can end the comment.
std::string CommentLine(std::string_view text);

// One word of a command. Text that is made into a word is never code.
class Word {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Word(const std::string& text) : shell_(ShellQuote(text)) {}
  Word(const char* text) : shell_(ShellQuote(text)) {}
  // NOLINTEND(google-explicit-constructor)

  // The path of one of the launch's `files`.
  static Word File(std::string_view name);
  // Each launcher sets NODE_RANK, MASTER_ADDR and MASTER_PORT. Only a starter may read them.
  static Word Variable(std::string_view name);

  const std::string& shell() const { return shell_; }

 private:
  Word() = default;
  std::string shell_;
};

using Words = std::vector<Word>;

struct Launch {
  struct File {
    std::string name, text;
  };

  std::vector<std::pair<std::string, std::string>> environment;
  // They are written to a new folder before the start. With a .py file, it is on PYTHONPATH.
  std::vector<File> files;
  // What starts the ranks of one node. Empty for torchrun.
  Words starter;
  // What each rank runs: a script, or "-m" and a module.
  Words program;
  // The program's arguments, a line each, and the name of the bash array that holds them.
  std::vector<Words> arguments;
  std::string array = "ARGS";
  // For a Kubeflow job, unless the user names another.
  std::string image;
  // What the user must know or replace, a sentence each. They become comments.
  std::vector<std::string> notes;
};

// Where a launch runs.
struct LaunchSite {
  std::string name;  // Of the job, as it was given.
  int64_t nodes = 1, devices_per_node = 1;
  std::string device;  // Such as "H100".
};

// `text` with only the characters that the launcher's scheduler takes in a name.
std::string JobName(std::string_view launcher, std::string_view text);

absl::Status CheckLauncher(std::string_view launcher);

// The `export` lines and the array, as a file to `source`.
std::string ToSourcedFile(const Launch& launch);

// The script or job of `launcher`: torchrun, slurm or kubeflow. `comments` are its first lines.
absl::StatusOr<std::string> ToLaunchText(std::string_view launcher, const Launch& launch,
                                         const LaunchSite& site, const std::string& comments);

}  // namespace shardwright
