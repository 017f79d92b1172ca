#include "service/batch/batch.h"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <set>

#include "base/interrupt.h"
#include "base/status.h"
#include "formats/import/hub/settings.h"
#include "formats/import/jobs.h"
#include "formats/import/trainers/read.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "service/batch/exports.h"
#include "service/batch/fingerprint.h"
#include "service/batch/runner.h"

namespace shardwright::batch {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<JobFile> ReadJobs(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  return ParseJobs(bytes);
}

fs::path Resolve(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : resolved;
}

// Fails each job whose result would replace an input of any job, in any shard.
absl::Status ProtectInputs(const Arguments& arguments, const Settings& settings,
                           const ResultFolder& results, std::vector<JobLine>& jobs) {
  std::set<fs::path> written = {arguments.jobs};
  std::set<fs::path> scripts;
  for (const JobLine& job : jobs) {
    written.insert({ModelOf(job, settings.folder), settings.folder / job.cluster});
    const fs::path from = settings.folder / job.from;
    if (job.from.empty() || !scripts.insert(from).second) continue;
    written.insert(from);
    if (std::error_code error; !fs::is_regular_file(from, error)) continue;
    for (const auto& [path, text] : FilesNamedBy(from)) written.insert(path);
  }
  for (const Arguments::Text& file :
       {arguments.tls_ca, arguments.tls_cert, arguments.tls_key, arguments.token_file}) {
    if (file) written.insert(*file);
  }
  std::set<fs::path> inputs;
  for (const fs::path& path : written) inputs.insert(Resolve(path));
  const fs::path summary = arguments.summary ? Resolve(*arguments.summary) : "";
  bool summary_collides = arguments.summary && inputs.contains(summary);
  const fs::path out = Resolve(arguments.out);
  for (JobLine& job : jobs) {
    if (!job.owns_name) continue;
    std::vector<fs::path> files;
    for (const std::string& name :
         {ResultFolder::PlanName(job.name), ExportName(job).value_or("")}) {
      if (!name.empty()) files.insert(files.end(), {results.File(name), results.StaleFile(name)});
    }
    for (const fs::path& file : files) {
      summary_collides |= out / file.filename() == summary;
      if (!inputs.contains(out / file.filename())) continue;
      job.owns_name = false;
      job.status = BadInput(Quote(file.string()), " is an input; give another name or --out");
    }
  }
  if (!summary_collides) return absl::OkStatus();
  return BadInput("--summary ", Quote(*arguments.summary),
                  " would overwrite an input or a result; name another file");
}

// Bad lines are dealt out too, so that exactly one shard reports each.
std::vector<JobLine> ShareOf(std::vector<JobLine> jobs, const Settings& settings) {
  std::vector<JobLine> share;
  for (int64_t i = 0; i < std::ssize(jobs); ++i) {
    if (i % settings.shards == settings.shard) share.push_back(std::move(jobs[i]));
  }
  return share;
}

v1::Summary Summarize(const Outcome& outcome, const Warnings& warnings) {
  v1::Summary summary;
  summary.mutable_jobs()->Add(outcome.jobs.begin(), outcome.jobs.end());
  const auto count = [&](v1::Job::State state) {
    return static_cast<int32_t>(std::ranges::count(outcome.jobs, state, &v1::Job::state));
  };
  summary.set_done(count(v1::Job::STATE_DONE));
  summary.set_kept(count(v1::Job::STATE_KEPT));
  summary.set_no_fit(count(v1::Job::STATE_NO_FIT));
  summary.set_failed(count(v1::Job::STATE_FAILED));
  summary.set_not_run(count(v1::Job::STATE_NOT_RUN));
  summary.set_stopped(outcome.stopped.message());
  summary.mutable_warnings()->Add(warnings.begin(), warnings.end());
  return summary;
}

// Standard output comes first, so that a file that cannot be written loses nothing.
absl::Status Print(const Arguments& arguments, const v1::Summary& summary) {
  SW_ASSIGN_OR_RETURN(const std::string shown,
                      arguments.json ? ToJson(summary) : SummaryTable(summary));
  absl::Status written = WriteStandardOutput(shown);
  if (!summary.stopped().empty()) {
    std::cerr << "error: the batch stopped: " << summary.stopped()
              << "\nThe plans so far are saved, and a rerun does the rest.\n";
  }
  if (const Arguments::Text& path = arguments.summary) {
    written.Update(At(Printable(*path), WriteFileAtomically(*path, SummaryCsv(summary))));
  }
  // The jobs have run, so this is no bad input, whose exit code says that a rerun is useless.
  return written.ok() ? written : absl::DataLossError(written.message());
}

absl::StatusOr<ExitCode> Run(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const Settings settings, Settings::From(arguments));
  SW_ASSIGN_OR_RETURN(JobFile file, At(Printable(arguments.jobs), ReadJobs(arguments.jobs)));
  for (const std::string& warning : file.warnings) {
    std::cerr << "warning: " << Printable(arguments.jobs) << ": " << warning << "\n";
  }
  const ResultFolder results(arguments.out);
  SW_RETURN_IF_ERROR(ProtectInputs(arguments, settings, results, file.jobs));
  SW_RETURN_IF_ERROR(At("--out " + Quote(arguments.out), results.Prepare()));
  if (const Arguments::Text& path = arguments.summary) {
    SW_RETURN_IF_ERROR(At("--summary " + Quote(*path), CheckWritable(*path)));
  }
  const std::vector<JobLine> jobs = ShareOf(std::move(file.jobs), settings);

  hub::AnchorPaths();
  CatchInterrupts();
  std::signal(SIGXFSZ, SIG_IGN);  // Past `ulimit -f`, a write fails and the batch goes on.
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the children would leave no exit codes.
  const Outcome outcome = [&] {
    Progress progress(arguments.jobs, static_cast<int>(jobs.size()));
    return RunJobs(jobs, settings, results, progress);
  }();
  if (absl::IsInvalidArgument(outcome.stopped)) return outcome.stopped;

  const v1::Summary summary = Summarize(outcome, file.warnings);
  SW_RETURN_IF_ERROR(Print(arguments, summary));
  if (absl::IsUnavailable(outcome.stopped)) return kExitServer;
  return summary.done() + summary.kept() == summary.jobs_size() ? kExitDone : kExitInternal;
}

}  // namespace
}  // namespace shardwright::batch

namespace shardwright {

absl::StatusOr<ExitCode> RunBatch(const Arguments& arguments) { return batch::Run(arguments); }

}  // namespace shardwright
