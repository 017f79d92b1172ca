// The jobs of a batch, from JSON lines or CSV: each a name, a model, and flags of `plan` or
// `evaluate`, and of `export`.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/text.h"

namespace shardwright {

inline constexpr size_t kMaxJobFileBytes = 64 << 20;
inline constexpr size_t kMaxJobs = 100'000;
inline constexpr size_t kMaxJobLineBytes = 100'000;
inline constexpr size_t kMaxJobNameBytes = 200;

struct JobLine {
  struct Flag {
    std::string name;                  // As in "time-limit".
    std::optional<std::string> value;  // Absent for a switch.
    std::string Argument() const { return "--" + name + (value ? "=" + *value : ""); }
    auto operator<=>(const Flag&) const = default;
  };

  int line = 0;      // From 1.
  std::string name;  // As it was written.
  // The name is safe as the start of a file's, and no earlier line has it.
  bool owns_name = false;
  std::string model, cluster;
  std::string from;        // A trainer's file, if any.
  bool evaluated = false;  // It has that or a layout, and so no search.
  std::optional<std::string> threads;
  // All that changes the plan, but for the three above. Sorted, and with numbers in one
  // spelling. `plan` checks the values.
  std::vector<Flag> flags;
  std::string export_format;  // Empty if it has no export.
  std::vector<Flag> launch;   // The flags of its export, sorted.
  // If not OK, only the line and the name count.
  absl::Status status;
};

struct JobFile {
  std::vector<JobLine> jobs;  // One for each line that is no header, comment or blank.
  Warnings warnings;
};

// A bad line is a job with a status; only what is wrong with the whole file is an error. Opens no
// file.
absl::StatusOr<JobFile> ParseJobs(std::string_view bytes);

}  // namespace shardwright
