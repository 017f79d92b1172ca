// Reads the job that a trainer's own file describes. It opens files, so it is for clients only.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

// Recognised by content: a launch script or a Kubernetes job, DeepSpeed's JSON, or Accelerate's
// config. Nothing is executed. Errors about the file start with its name.
//
// `request` has the cluster, and the options and the keys of a layout that override the file's.
// This completes its options, calls `load_model` to set its graph, and then sets its layout, its
// trainer and its warnings.
absl::Status ReadTrainerFile(const std::string& path,
                             const std::function<absl::Status()>& load_model,
                             v1::EvaluateRequest& request);

// The contents, by path, of the other files that the job depends on, such as a sourced script.
std::map<std::string, std::string> FilesNamedBy(const std::string& path);

}  // namespace shardwright
