// The export that a job asks for beside its plan.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/import/jobs.h"

namespace shardwright::batch {

// Its file's name, such as "NAME.megatron.sbatch"; empty if the job asks for none. An error if its
// format, launcher or other keys are bad, so that no search is spent on such a job.
absl::StatusOr<std::string> ExportName(const JobLine& job);

// The arguments with which this program prints it.
std::vector<std::string> ExportCommand(const JobLine& job, const std::filesystem::path& plan);

}  // namespace shardwright::batch
