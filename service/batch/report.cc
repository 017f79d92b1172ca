#include "service/batch/report.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "formats/text/table.h"

namespace shardwright::batch {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

std::string StateName(v1::Job::State state) {
  return absl::AsciiStrToLower(v1::Job::State_Name(state).substr(sizeof("STATE")));
}

// A spreadsheet that expects semicolons starts a new cell after one, even within quotation marks.
std::string CsvText(std::string_view text) {
  std::string cell = "\"";
  bool starts = true;
  for (const char c : Printable(text)) {
    if (starts && absl::StrContains("=+-@", c)) cell += '\'';
    starts = c == ';' || (starts && (c == ' ' || c == '"'));
    cell.append(c == '"' ? 2 : 1, c);
  }
  return text.empty() ? "" : cell + '"';
}

}  // namespace

Progress::Progress(std::string job_file, int total)
    : job_file_(std::move(job_file)), total_(total), terminal_(isatty(STDERR_FILENO) != 0) {
  if (terminal_) std::cerr << Bar();
}

Progress::~Progress() {
  if (terminal_) std::cerr << kClearLine;
}

void Progress::Finished(const v1::Job& job) {
  const std::scoped_lock lock(mutex_);
  ++finished_;
  const std::string name = job.name().empty() ? "" : Quote(job.name());
  const std::string place =
      absl::StrCat(Printable(job_file_), ": line ", job.line(), name.empty() ? "" : ", ", name);
  std::string text(terminal_ ? kClearLine : "");
  if (!job.error().empty()) {
    ++failed_;
    absl::StrAppend(&text, "error: ", place, ": ", job.error(), "\n");
  } else if (job.state() == v1::Job::STATE_DONE) {
    ++searched_;
    for (const std::string& warning : job.warnings()) {
      absl::StrAppend(&text, "warning: ", place, ": ", Printable(warning), "\n");
    }
    if (!terminal_) absl::StrAppend(&text, "[", finished_, "/", total_, "] ", name, " is done\n");
  }
  std::cerr << text + (terminal_ ? Bar() : "");
}

void Progress::Warn(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  std::cerr << absl::StrCat(terminal_ ? kClearLine : "", "warning: ", Printable(text), "\n",
                            terminal_ ? Bar() : "");
}

std::string Progress::Bar() const {
  constexpr int kWidth = 24;
  const int full = kWidth * finished_ / std::max(total_, 1);
  std::string bar = absl::StrCat("[", std::string(full, '#'), std::string(kWidth - full, '-'), "] ",
                                 finished_, "/", total_);
  if (failed_ > 0) absl::StrAppend(&bar, ", ", failed_, " failed");
  if (searched_ > 0 && finished_ < total_) {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
    absl::StrAppendFormat(&bar, ", about %.0f s left",
                          spent.count() / searched_ * (total_ - finished_));
  }
  return bar;
}

std::string SummaryTable(const v1::Summary& summary) {
  std::vector<TextRow> rows = {
      {"line", "name", "state", "step time", "peak memory", "search", "mesh, or error"}};
  for (const v1::Job& job : summary.jobs()) {
    const bool planned = job.has_plan_file();
    rows.push_back({absl::StrCat(job.line()), job.name(), StateName(job.state()),
                    planned ? FormatSeconds(job.step_seconds()) : "",
                    planned ? FormatBytes(static_cast<double>(job.peak_memory_bytes())) : "",
                    planned ? FormatSeconds(job.search_seconds()) : "",
                    planned ? job.mesh() : job.error()});
  }
  std::vector<std::string> counts;
  for (const auto& [count, words] :
       {std::pair(summary.done(), " done"), std::pair(summary.kept(), " kept from an earlier run"),
        std::pair(summary.no_fit(), " with no plan that fits"),
        std::pair(summary.failed(), " failed"), std::pair(summary.not_run(), " not run")}) {
    if (count > 0) counts.push_back(absl::StrCat(count, words));
  }
  if (counts.empty()) return "This shard has no jobs.\n";
  return absl::StrCat(FormatTable(rows, "rllrrrl"), "\n", summary.jobs_size(),
                      summary.jobs_size() == 1 ? " job: " : " jobs: ", absl::StrJoin(counts, ", "),
                      "\n");
}

std::string SummaryCsv(const v1::Summary& summary) {
  std::string csv =
      "line,name,state,step_seconds,peak_memory_bytes,search_seconds,mesh,plan_file,warnings,"
      "error\r\n";
  for (const v1::Job& job : summary.jobs()) {
    const std::string numbers = job.has_plan_file()
                                    ? absl::StrFormat("%.9g,%d,%.3f", job.step_seconds(),
                                                      job.peak_memory_bytes(), job.search_seconds())
                                    : ",,";
    absl::StrAppendFormat(&csv, "%d,%s,%s,%s,%s,%s,%s,%s\r\n", job.line(), CsvText(job.name()),
                          StateName(job.state()), numbers, CsvText(job.mesh()),
                          CsvText(job.plan_file()), CsvText(absl::StrJoin(job.warnings(), " | ")),
                          CsvText(job.error()));
  }
  // Without the mark, Excel reads UTF-8 in the local code page.
  return std::ranges::all_of(csv, absl::ascii_isascii) ? csv : "\xEF\xBB\xBF" + csv;
}

}  // namespace shardwright::batch
