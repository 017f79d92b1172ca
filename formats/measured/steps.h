// A table of measured steps. docs/calibration.md lists its columns.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "formats/csv.h"
#include "shardwright/v1/measurements.pb.h"

namespace shardwright {

std::optional<CsvHeader> FindStepsHeader(std::string_view text);

// Also reads the models, plans and clusters that it names, from `folder`.
absl::StatusOr<v1::Measurements> ReadSteps(std::string_view text, const CsvHeader& header,
                                           const std::filesystem::path& folder);

}  // namespace shardwright
