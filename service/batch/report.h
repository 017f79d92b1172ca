// What a batch tells people: progress while it runs, and the summary as a table or as CSV.
#pragma once

#include <chrono>
#include <filesystem>
#include <mutex>
#include <string>
#include <string_view>

#include "shardwright/batch/v1/summary.pb.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright::batch {

// On standard error: each job's error and warnings as they come, and then a bar on a terminal, or
// elsewhere a line for each search that ends. Thread-safe.
class Progress {
 public:
  Progress(std::string job_file, int total);
  // Clears the bar.
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void Finished(const v1::Job& job);
  void Warn(std::string_view text);

 private:
  std::string Bar() const;

  const std::string job_file_;
  const int total_;
  const bool terminal_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  int finished_ = 0, searched_ = 0, failed_ = 0;
};

// Fills in what a job's row says of its plan.
void Describe(const shardwright::v1::Plan& plan, const std::filesystem::path& file, v1::Job& row);

std::string SummaryTable(const v1::Summary& summary);

// No cell is one that a spreadsheet would run as a formula.
std::string SummaryCsv(const v1::Summary& summary);

}  // namespace shardwright::batch
