// From a plan to what other programs read. service/handlers/export.cc names the formats.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "costmodel/step/job.h"
#include "costmodel/step/sharding.h"
#include "shardwright/v1/export.pb.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

// A plan's parameters in the terms of JAX and of PyTorch. Where those cannot express a layout, the
// nearest one is given, with a warning.
absl::StatusOr<v1::JaxShardings> ToJax(const v1::Plan& plan);
absl::StatusOr<v1::TorchPlacements> ToTorch(const v1::Plan& plan);

absl::StatusOr<v1::PaddleAnnotations> ToPaddle(const v1::Plan& plan);
absl::StatusOr<v1::MindSporeAnnotations> ToMindSpore(const v1::Plan& plan);

// The ONNX model that a plan was made for, with the plan as its device configuration (IR 11).
// Errors about either start with "plan: " or "graph: ".
absl::StatusOr<v1::ExportResponse> AnnotateOnnx(const v1::Plan& plan, std::string_view model);

// The best layout that a trainer can run, as its settings; with a launcher, as a whole launch.
// trainer_job.h says which layout that is.
absl::StatusOr<v1::FrameworkSettings> ToMegatron(const v1::Plan& plan,
                                                 const v1::LaunchOptions& options);
absl::StatusOr<v1::FrameworkSettings> ToDeepSpeed(const v1::Plan& plan,
                                                  const v1::LaunchOptions& options);
absl::StatusOr<v1::FrameworkSettings> ToAccelerate(const v1::Plan& plan,
                                                   const v1::LaunchOptions& options);
absl::StatusOr<v1::FrameworkSettings> ToTorchtitan(const v1::Plan& plan,
                                                   const v1::LaunchOptions& options);

// The inputs that the model reads, and the type that it computes in, as a call of its module would
// have them. It has the whole batch.
v1::Capture ToInputs(const Model& model);

// Spells out the paths that the evaluator estimates. The job has the whole batch, and `micro` is
// the model of the sharding. An illegal sharding is bad input, and so is a `plan` with a setting
// that Plan.apply cannot run.
absl::StatusOr<v1::Schedule> ToSchedule(const v1::Plan& plan, const Job& job, const Model& micro,
                                        const Sharding& sharding);

}  // namespace shardwright
