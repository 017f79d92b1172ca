#include "service/batch/runner.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/interrupt.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/thread_pool.h"
#include "formats/io/digest.h"
#include "formats/io/json.h"
#include "formats/io/temporary_file.h"
#include "formats/text/summaries.h"
#include "service/batch/child.h"
#include "service/batch/exports.h"
#include "service/batch/fingerprint.h"
#include "service/batch/remote.h"
#include "service/client/connection.h"

namespace shardwright::batch {
namespace {

using Plan = shardwright::v1::Plan;

// A server that stops loses its searches or cuts them short, and in a rolling update so may the
// next that a job goes to.
constexpr int kRemoteAttempts = 5;
// gRPC starts up to 16 for its events, and a few more.
constexpr int kClientThreads = 24;

// What one job is given.
struct Share {
  int threads;
  int64_t memory_bytes;
  bool alone;  // There is no more memory to give.
};

absl::StatusOr<Plan> ParsePlan(const std::string& json) {
  SW_ASSIGN_OR_RETURN(const JsonDocument document, JsonDocument::Parse(json));
  Plan plan;
  SW_RETURN_IF_ERROR(document.ReadInto(plan));
  return plan;
}

class Runner {
 public:
  Runner(const std::vector<JobLine>& jobs, const Settings& settings, const ResultFolder& results,
         Progress& progress)
      : jobs_(jobs),
        settings_(settings),
        results_(results),
        progress_(progress),
        fingerprints_(settings.folder) {
    if (settings.remote) remote_.emplace(*settings.remote);
    for (const JobLine& job : jobs) {
      v1::Job& row = rows_.emplace_back();
      row.set_line(job.line);
      row.set_name(Printable(job.name));
      row.set_state(v1::Job::STATE_NOT_RUN);
    }
  }

  Outcome Run() && {
    const absl::Status server = remote_ ? MeetServer() : absl::OkStatus();
    ForEachOpen(settings_.threads,
                [&](const JobLine& job, v1::Job& row) { return Check(job, row); });
    if (std::ranges::any_of(rows_, NeedsSearch)) Stop(server);
    if (OpenCount() > 0) SearchAll();
    if (Interrupted() && OpenCount() > 0) stopped_ = absl::CancelledError("interrupted");
    return {std::move(rows_), stopped_};
  }

 private:
  static bool NeedsSearch(const v1::Job& row) {
    return row.state() == v1::Job::STATE_NOT_RUN && !row.has_plan_file();
  }

  int OpenCount() const {
    return static_cast<int>(std::ranges::count(rows_, v1::Job::STATE_NOT_RUN, &v1::Job::state));
  }

  // In the file's order. A step's error fails its job, unless the step was interrupted.
  void ForEachOpen(int workers, absl::FunctionRef<absl::Status(const JobLine&, v1::Job&)> step) {
    std::atomic<size_t> next = 0;
    ThreadPool(workers).ParallelFor(workers, [&](int) {
      for (size_t i = next++; i < jobs_.size() && !Stopped(); i = next++) {
        v1::Job& row = rows_[i];
        if (row.state() != v1::Job::STATE_NOT_RUN) continue;
        const absl::Status status = step(jobs_[i], row);
        if (!status.ok() && !absl::IsCancelled(status)) {
          row.set_state(v1::Job::STATE_FAILED);
          row.set_error(Printable(status.message()));
        }
        if (row.state() != v1::Job::STATE_NOT_RUN) progress_.Finished(row);
      }
    });
  }

  void Stop(const absl::Status& reason) {
    const std::scoped_lock lock(mutex_);
    stopped_.Update(reason);
  }

  bool Stopped() {
    const std::scoped_lock lock(mutex_);
    return Interrupted() || !stopped_.ok();
  }

  // Results can be kept without it, so it is waited for only if some job has none.
  absl::Status MeetServer() {
    const absl::Status status = remote_->Probe();
    if (settings_.remote->retries || !SaysUnreachable(status.message())) return status;
    const bool needed = std::ranges::any_of(jobs_, [&](const JobLine& job) {
      v1::Job row;
      return Check(job, row).ok() && !row.has_plan_file();
    });
    return needed ? remote_->Await(progress_) : status;
  }

  // What a receipt holds after the job's fingerprint: the program that searches, if it is not this
  // one. Absent if the server has not answered.
  std::optional<std::string> Searcher() const {
    if (!remote_) return "";
    const std::optional<std::string> program = remote_->program();
    if (!program) return std::nullopt;
    return program == ProgramDigest().value_or("") ? "" : " " + *program;
  }

  // A job that needs more than its share of memory stays open for a round with half as many.
  void SearchAll() {
    int parallel = std::min(settings_.parallel, OpenCount());
    const auto threads = static_cast<int>(CeilDiv(settings_.threads, parallel));
    for (; parallel > 0; parallel = std::min(parallel / 2, OpenCount())) {
      const Share share = {threads, settings_.memory_bytes / parallel, parallel == 1};
      ForEachOpen(parallel,
                  [&](const JobLine& job, v1::Job& row) { return Finish(job, share, row); });
    }
  }

  std::filesystem::path PlanFile(const JobLine& job) const {
    return results_.File(ResultFolder::PlanName(job.name));
  }

  // Leaves the job open if it needs a search or an export.
  absl::Status Check(const JobLine& job, v1::Job& row) {
    if (!job.owns_name) return job.status;
    const absl::Status planned = CheckPlan(job, row);
    if (absl::IsCancelled(planned) || !job.status.ok()) return planned;
    SW_ASSIGN_OR_RETURN(const std::string name, ExportName(job));
    if (!name.empty()) {
      const absl::StatusOr<std::string> wanted = fingerprints_.OfExport(job, PlanFile(job));
      const auto is_current = [&](const ResultFolder::Result& result) {
        return wanted.ok() && result.fingerprint == *wanted;
      };
      SW_ASSIGN_OR_RETURN(const bool current, results_.Reconcile(name, is_current));
      if (!current) return planned;
      row.set_export_file(Printable(results_.File(name).string()));
    }
    if (row.has_plan_file()) row.set_state(v1::Job::STATE_KEPT);
    return planned;
  }

  // Gives the row its plan, if that is current.
  absl::Status CheckPlan(const JobLine& job, v1::Job& row) {
    const absl::StatusOr<std::string> fingerprint =
        job.status.ok() ? fingerprints_.Of(job) : job.status;
    if (absl::IsCancelled(fingerprint.status())) return fingerprint.status();
    absl::StatusOr<Plan> plan;
    const auto is_current = [&](const ResultFolder::Result& result) {
      if (!fingerprint.ok() || !result.fingerprint.starts_with(*fingerprint)) return false;
      if (const auto searcher = Searcher();
          searcher && result.fingerprint != *fingerprint + *searcher) {
        return false;
      }
      plan = ParsePlan(result.contents);
      return plan.ok();
    };
    SW_ASSIGN_OR_RETURN(const bool current,
                        results_.Reconcile(ResultFolder::PlanName(job.name), is_current));
    if (current) Describe(*plan, PlanFile(job), row);
    return fingerprint.status();
  }

  std::vector<std::string> Command(const JobLine& job, int threads) {
    std::vector<std::string> command = {job.evaluated ? "evaluate" : "plan", "--json",
                                        "--cluster=" + job.cluster};
    if (!job.from.empty()) command.push_back("--from=" + job.from);
    for (const JobLine::Flag& flag : job.flags) command.push_back(flag.Argument());
    if (job.threads || !remote_) {
      command.push_back("--threads=" + job.threads.value_or(absl::StrCat(threads)));
    }
    command.insert(command.end(), settings_.server_flags.begin(), settings_.server_flags.end());
    command.insert(command.end(), {"--", fingerprints_.Pinned(job)});
    return command;
  }

  MemoryCap CapOf(const JobLine& job, const Share& share) const {
    uint32_t own = 0;
    const bool has_own = job.threads && absl::SimpleAtoi(*job.threads, &own);
    const int64_t threads = has_own ? int64_t{own} : share.threads;
    return {share.memory_bytes, remote_ ? kClientThreads : threads};
  }

  // Leaves the job open for a larger share, if there is one.
  static absl::Status OutOfMemory(const ChildResult& child, const Share& share) {
    if (!share.alone) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        child.error, ", even with all the ", FormatBytes(static_cast<double>(share.memory_bytes)),
        " that the batch has for its jobs; give it more, or fewer --threads"));
  }

  absl::Status Finish(const JobLine& job, const Share& share, v1::Job& row) {
    if (!row.has_plan_file()) SW_RETURN_IF_ERROR(Search(job, share, row));
    if (!row.has_plan_file()) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const std::string name, ExportName(job));
    if (!name.empty()) {
      std::error_code error;
      const std::filesystem::path plan = std::filesystem::absolute(PlanFile(job), error);
      SW_ASSIGN_OR_RETURN(const std::string fingerprint, fingerprints_.OfExport(job, plan));
      SW_ASSIGN_OR_RETURN(ChildResult child,
                          RunChild(ExportCommand(job, plan), settings_.folder, CapOf(job, share)));
      if (child.out_of_memory) return OutOfMemory(child, share);
      if (child.exit_code != kExitDone) {
        std::string_view cause = child.error;
        absl::ConsumePrefix(&cause, Printable(plan.string()) + ": ");
        return absl::UnknownError(absl::StrCat("export: ", cause));
      }
      SW_RETURN_IF_ERROR(Save(name, {std::move(child.output), fingerprint}));
      row.set_export_file(Printable(results_.File(name).string()));
      for (const std::string& warning : child.warnings) row.add_warnings("export: " + warning);
    }
    row.set_state(v1::Job::STATE_DONE);
    return absl::OkStatus();
  }

  absl::Status Search(const JobLine& job, const Share& share, v1::Job& row) {
    SW_ASSIGN_OR_RETURN(const std::string fingerprint, fingerprints_.Of(job));
    for (int attempts = remote_ ? kRemoteAttempts : 1; attempts > 0; --attempts) {
      const std::string receipt = fingerprint + Searcher().value_or("");
      SW_ASSIGN_OR_RETURN(ChildResult child, RunChild(Command(job, share.threads), settings_.folder,
                                                      CapOf(job, share)));
      if (child.out_of_memory) return OutOfMemory(child, share);
      if (child.exit_code == kExitServer && remote_) {
        // Tells a server that refuses one job, or was away, from one that would fail them all.
        const absl::Status server = remote_->Await(progress_);
        if (absl::IsCancelled(server)) return server;
        Stop(server);
        if (server.ok() && SaysUnreachable(child.error) && attempts > 1) continue;
      }
      if (child.exit_code != kExitDone && child.exit_code != kExitNoFit) {
        return absl::UnknownError(child.error);
      }
      SW_ASSIGN_OR_RETURN(const Plan plan, ParsePlan(child.output));
      if (WasCutShort(plan)) continue;
      if (child.exit_code == kExitNoFit) {
        row.set_state(v1::Job::STATE_NO_FIT);
        row.set_error(child.error);
        return absl::OkStatus();
      }
      if (fingerprints_.Of(job).value_or("") != fingerprint) {
        return absl::AbortedError("its model or its cluster changed during the search");
      }
      SW_RETURN_IF_ERROR(
          Save(ResultFolder::PlanName(job.name), {std::move(child.output), receipt}));
      Describe(plan, PlanFile(job), row);
      return absl::OkStatus();
    }
    return absl::AbortedError(
        remote_
            ? "the search was cut short each time, by --timeout or by a server that was stopping"
            : "the search was cut short by a signal");
  }

  absl::Status Save(const std::string& name, const ResultFolder::Result& result) {
    const absl::Status status = results_.Save(name, result);
    if (IsDiskFull(status)) Stop(absl::ResourceExhaustedError("the disk of --out is full"));
    return status;
  }

  const std::vector<JobLine>& jobs_;
  const Settings& settings_;
  const ResultFolder& results_;
  Progress& progress_;
  Fingerprints fingerprints_;
  std::optional<Remote> remote_;
  std::vector<v1::Job> rows_;  // One for each job.
  std::mutex mutex_;
  absl::Status stopped_;
};

}  // namespace

Outcome RunJobs(const std::vector<JobLine>& jobs, const Settings& settings,
                const ResultFolder& results, Progress& progress) {
  return Runner(jobs, settings, results, progress).Run();
}

}  // namespace shardwright::batch
