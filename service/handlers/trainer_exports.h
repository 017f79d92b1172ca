#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/export.pb.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

using TrainerExport = absl::StatusOr<v1::FrameworkSettings>(const v1::Plan&,
                                                            const v1::LaunchOptions&);

// Null unless the format is a trainer's.
TrainerExport* FindTrainerExport(std::string_view format);

}  // namespace shardwright
