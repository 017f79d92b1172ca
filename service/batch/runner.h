#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/jobs.h"
#include "service/batch/report.h"
#include "service/batch/result_folder.h"
#include "service/batch/settings.h"

namespace shardwright::batch {

struct Outcome {
  std::vector<v1::Job> jobs;
  // Why some were not run: an interrupt, a full disk, server flags that are bad input, or a server
  // that is UNAVAILABLE.
  absl::Status stopped;
};

// Keeps the results that are current, and searches for the others.
Outcome RunJobs(const std::vector<JobLine>& jobs, const Settings& settings,
                const ResultFolder& results, Progress& progress);

}  // namespace shardwright::batch
