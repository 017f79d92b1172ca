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
#include "formats/text/plan_terms.h"
#include "formats/text/table.h"
#include "formats/text/units.h"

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

std::string CsvNumber(bool present, double number) {
  return present ? absl::StrFormat("%.9g", number) : "";
}

TextRow TableRow(const v1::Job& job) {
  const bool planned = job.has_plan_file();
  const std::string mesh = job.fits() ? job.mesh() : job.mesh() + "; it does not fit";
  return {
      absl::StrCat(job.line()),
      job.name(),
      StateName(job.state()),
      planned ? FormatSeconds(job.step_seconds()) : "",
      planned ? FormatBytes(static_cast<double>(job.peak_memory_bytes())) : "",
      planned ? FormatSeconds(job.search_seconds()) : "",
      job.layout(),
      job.has_tokens_per_second_per_device() ? FormatRate(job.tokens_per_second_per_device()) : "",
      job.has_mfu() ? absl::StrFormat("%.1f%%", 100 * job.mfu()) : "",
      job.has_training_days() ? FormatDays(job.training_days()) : "",
      job.has_training_dollars() ? FormatDollars(job.training_dollars()) : "",
      planned && job.error().empty() ? mesh : job.error()};
}

}  // namespace

void Describe(const shardwright::v1::Plan& plan, const std::filesystem::path& file, v1::Job& row) {
  const shardwright::v1::Cost& cost = plan.cost();
  row.set_plan_file(Printable(file.string()));
  std::string meshes;
  for (const auto& group : plan.allocation().groups()) {
    meshes += (meshes.empty() ? "" : " | ") + FormatMesh(group.mesh());
  }
  row.set_mesh(meshes.empty() ? FormatMesh(plan.mesh()) : meshes);
  row.set_step_seconds(cost.step_seconds());
  row.set_peak_memory_bytes(cost.peak_memory_bytes());
  row.set_search_seconds(plan.search().wall_seconds());
  *row.mutable_warnings() = plan.warnings();
  if (plan.has_parallelism()) row.set_layout(DescribeParallelism(plan.parallelism()));
  if (cost.tokens_per_second_per_device() > 0) {
    row.set_tokens_per_second_per_device(cost.tokens_per_second_per_device());
  }
  if (cost.mfu() > 0) row.set_mfu(cost.mfu());
  if (cost.has_training_days()) row.set_training_days(cost.training_days());
  if (cost.has_training_dollars()) row.set_training_dollars(cost.training_dollars());
  row.set_fits(Fits(cost));
}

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
  std::vector<TextRow> rows = {{"line", "name", "state", "step time", "peak memory", "search",
                                "layout", "tokens/s/device", "MFU", "time to train", "cost",
                                "mesh, or error"}};
  std::string alignment = "rllrrrlrrrrl";
  for (const v1::Job& job : summary.jobs()) rows.push_back(TableRow(job));
  // Those from the layout to the cost are left out if no job has them.
  constexpr int kLayoutColumn = 6, kCostColumn = 10;
  for (int column = kCostColumn; column >= kLayoutColumn; --column) {
    const auto filled = [&](const TextRow& row) { return !row[column].empty(); };
    if (std::any_of(rows.begin() + 1, rows.end(), filled)) continue;
    for (TextRow& row : rows) row.erase(row.begin() + column);
    alignment.erase(column, 1);
  }
  std::vector<std::string> counts;
  for (const auto& [count, words] :
       {std::pair(summary.done(), " done"), std::pair(summary.kept(), " kept from an earlier run"),
        std::pair(summary.no_fit(), " with no plan that fits"),
        std::pair(summary.failed(), " failed"), std::pair(summary.not_run(), " not run")}) {
    if (count > 0) counts.push_back(absl::StrCat(count, words));
  }
  if (counts.empty()) return "This shard has no jobs.\n";
  return absl::StrCat(FormatTable(rows, alignment), "\n", summary.jobs_size(),
                      summary.jobs_size() == 1 ? " job: " : " jobs: ", absl::StrJoin(counts, ", "),
                      "\n");
}

std::string SummaryCsv(const v1::Summary& summary) {
  std::string csv =
      "line,name,state,step_seconds,peak_memory_bytes,search_seconds,mesh,plan_file,warnings,"
      "error,layout,tokens_per_second_per_device,mfu,training_days,training_dollars,fits,"
      "export_file\r\n";
  for (const v1::Job& job : summary.jobs()) {
    const std::string numbers = job.has_plan_file()
                                    ? absl::StrFormat("%.9g,%d,%.3f", job.step_seconds(),
                                                      job.peak_memory_bytes(), job.search_seconds())
                                    : ",,";
    absl::StrAppendFormat(&csv, "%d,%s,%s,%s,%s,%s,%s,%s,", job.line(), CsvText(job.name()),
                          StateName(job.state()), numbers, CsvText(job.mesh()),
                          CsvText(job.plan_file()), CsvText(absl::StrJoin(job.warnings(), " | ")),
                          CsvText(job.error()));
    const std::string_view fits = job.fits() ? "true" : "false";
    absl::StrAppendFormat(
        &csv, "%s,%s,%s,%s,%s,%s,%s\r\n", CsvText(job.layout()),
        CsvNumber(job.has_tokens_per_second_per_device(), job.tokens_per_second_per_device()),
        CsvNumber(job.has_mfu(), job.mfu()),
        CsvNumber(job.has_training_days(), job.training_days()),
        CsvNumber(job.has_training_dollars(), job.training_dollars()), job.has_fits() ? fits : "",
        CsvText(job.export_file()));
  }
  // Without the mark, Excel reads UTF-8 in the local code page.
  return std::ranges::all_of(csv, absl::ascii_isascii) ? csv : "\xEF\xBB\xBF" + csv;
}

}  // namespace shardwright::batch
