// A job as a trainer's settings state it, joined with what the user gives.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "formats/import/shell/script.h"
#include "formats/import/trainers/settings.h"
#include "shardwright/v1/planner_service.pb.h"
#include "strategy/space/layout_spec.h"

namespace shardwright::trainers {

// A reader fills `layout` and `options` with what the file says. It goes on after an error, and the
// first is kept.
class Setup {
 public:
  // `request` is as ReadTrainerFile() takes it. A log records what ran, so it overrides the request
  // and not the other way round, and it is an error if it ran another model.
  static absl::StatusOr<Setup> For(const v1::EvaluateRequest& request, bool is_log = false);

  // These read one of `names`, as Settings::Find() does. `remedy` is the key of a layout, or the
  // flag, that states the same. A value that cannot be known is an error unless the user gives
  // that; without a remedy it is taken to be absent. So is "auto".
  std::optional<std::string> Text(const Settings& from, std::string_view names,
                                  std::string_view remedy);  // As a Keyword().
  std::optional<int64_t> Count(const Settings& from, std::string_view names,
                               std::string_view remedy, int64_t least = 1);
  std::optional<bool> Switch(const Settings& from, std::string_view names, std::string_view remedy);
  bool On(const Settings& from, std::string_view names, std::string_view remedy) {
    return Switch(from, names, remedy).value_or(false);
  }
  const Setting* Known(const Settings& from, std::string_view names, std::string_view remedy);

  // Sets a key of `layout` from its text, as in "overlap=tp+dp".
  void SetKey(std::string_view key, std::string_view value);
  // Warns of those of `names` that are in force, which the estimate leaves out.
  void LeaveOut(const Settings& from, std::initializer_list<std::string_view> names);
  void Refuse(const Setting& setting, std::string_view wanted);

  template <typename... Parts>
  void Warn(const Parts&... parts) {
    warnings.push_back(absl::StrCat(parts...));
  }
  template <typename... Parts>
  void Fail(const Parts&... parts) {
    status.Update(absl::InvalidArgumentError(absl::StrCat(parts...)));
  }

  // So far, with what the user gives.
  Choices LayoutInForce() const;
  v1::JobOptions OptionsInForce() const;
  bool Gives(std::string_view remedy) const;
  int64_t Devices() const;  // That the job is evaluated on.
  int64_t DataRanks() const;
  int64_t nodes() const { return devices_ / node_size_; }
  int64_t node_size() const { return node_size_; }

  // From here on, what has been read is taken as the record of a run.
  void TakeAsLogged();

  // Completes `request`, as ReadTrainerFile() does. `name`, if any, starts the messages.
  absl::Status Finish(const std::string& name, const std::function<absl::Status()>& load_model,
                      v1::EvaluateRequest& request) &&;

  shell::Folder folder;  // Of the file.
  std::string trainer;
  Choices layout;
  v1::JobOptions options;
  int64_t ranks = 0;  // That the file launches, if it says so.
  Settings megatron;  // Its flags, for what can be read only once the model is known.
  Warnings warnings;
  absl::Status status;

 private:
  void CheckModel(const Settings& config);
  void WarnOfOverrides();

  Choices given_layout_;
  v1::JobOptions given_options_;
  int64_t devices_ = 1, node_size_ = 1;
  bool is_log_ = false;
};

// Each of these reads one kind of settings.
void ReadMegatron(const Settings& flags, Setup& setup);
void ReadMegatronStages(int64_t layers, Setup& setup);  // 0 if the model does not say.
// Only what does not depend on the batch.
void ReadDeepSpeed(const Settings& config, Setup& setup);
// `flags` are those of the launch, which override its keys.
void ReadAccelerate(const Settings& config, const Settings& flags, Setup& setup);
// Those of transformers' Trainer.
void ReadTrainingArguments(const Settings& flags, Setup& setup);
// From DeepSpeed's three keys, of which any may be absent, and from what `setup` has already.
void ReadBatch(const Settings& config, Setup& setup);
void ReadScript(std::string_view text, Setup& setup);
// Trainer's arguments in a file, as TRL and LLaMA-Factory take them.
void ReadRecipe(const Settings& recipe, Setup& setup);

// Any kind of file. It sets the status of `setup`, without the file's name.
void ReadFileInto(const std::string& path, Setup& setup);

}  // namespace shardwright::trainers
