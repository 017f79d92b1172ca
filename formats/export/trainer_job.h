// What a trainer's settings are written from: the best layout that it can run, how the step runs,
// the model, and what the user gave for the launch.
//
// A setting that the trainer lacks is refused if the job would then compute something else, or
// need more memory. If it would only take longer, the setting is left out with a warning.
#pragma once

#include <google/protobuf/struct.pb.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "formats/export/launch.h"
#include "shardwright/v1/export.pb.h"
#include "shardwright/v1/planner_service.pb.h"
#include "strategy/space/layout_spec.h"

namespace shardwright {

struct TrainerJob {
  // It points into `plan` and `options`. The layout is the plan's own if that was evaluated, or
  // searched for this framework. Otherwise it is the plan's entry for the framework in `trainers`,
  // or else the best of the baselines that `families` name: by default the framework's.
  static absl::StatusOr<TrainerJob> From(const v1::Plan& plan, const v1::LaunchOptions& options,
                                         const std::string& framework,
                                         const std::vector<std::string>& families = {});
  // For a layout that the caller has chosen.
  static absl::StatusOr<TrainerJob> From(const v1::Plan& plan, const v1::LaunchOptions& options,
                                         const std::string& framework,
                                         const v1::Baseline& baseline);

  int stages() const { return spec.pipeline().stages(); }
  bool launches() const { return !options.launcher().empty(); }
  bool has_model() const { return !config.fields().empty(); }
  // Bad input that names the remedy, unless the plan has its model's config and a sequence length.
  absl::Status NeedModel() const;

  template <typename... Parts>
  void Warn(const Parts&... parts) {
    settings.add_warnings(absl::StrCat(parts...));
  }
  void WarnOfSelective();
  void LeaveOut(std::string_view setting, std::string_view reason);

  // The prediction and the warnings, as comments that start with '#'.
  std::string Comments(std::string_view version) const;
  // With a launcher, the text is the script or job that runs `launch`. Without one it is `text`.
  absl::StatusOr<v1::FrameworkSettings> Finish(std::string_view version, const std::string& text,
                                               Launch launch) &&;

  const v1::Plan& plan;
  const v1::LaunchOptions& options;
  LayoutSpec spec;
  v1::Runtime runtime;          // That of the prediction, which may not be the plan's.
  Execution execution;          // With its gradient_type.
  bool states_overlap = false;  // The overlap is the user's, and not the runtime's.
  int layers = 0;
  int64_t seq = 0;    // 0 if the model has none.
  int64_t steps = 0;  // From --steps or the plan's --tokens; or else a short trial, with a note.
  std::string dtype;
  bool experts = false;
  bool sgd = false;
  // Of the plan's `source`, and empty without one. Read it with huggingface::Config.
  google::protobuf::Struct config;
  std::string tokenizer;  // From --tokenizer, or the model's name on the hub; or empty.
  LaunchSite site;
  v1::FrameworkSettings settings;
};

// That the graph of a config is that of the plan's model, as far as their sizes tell.
absl::Status CheckHasParametersOf(const v1::Graph& graph, const v1::Plan& plan);

}  // namespace shardwright
