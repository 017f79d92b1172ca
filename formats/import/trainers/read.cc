#include "formats/import/trainers/read.h"

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "formats/import/shell/script.h"
#include "formats/import/trainers/setup.h"
#include "formats/io/file.h"
#include "re2/re2.h"

namespace shardwright {
namespace trainers {
namespace {

bool IsAccelerateConfig(const Settings& config) {
  return config.Find("distributed_type|compute_environment") != nullptr ||
         config.HasGroup("fsdp_config") || config.HasGroup("deepspeed_config");
}

bool IsDeepSpeedConfig(const Settings& config) {
  // Other trainers' files have gradient_accumulation_steps too.
  if (config.Find("base_model|model_name_or_path|output_dir|learning_rate") != nullptr &&
      !config.HasGroup("zero_optimization")) {
    return false;
  }
  return config.Find(
             "train_batch_size|train_micro_batch_size_per_gpu|gradient_accumulation_steps|"
             "zero_optimization") != nullptr ||
         config.HasGroup("zero_optimization") || config.HasGroup("bf16") || config.HasGroup("fp16");
}

absl::Status ReadContents(const std::filesystem::path& path, Setup& setup) {
  constexpr size_t kLargest = 1 << 20;
  // What comes first, after any comments.
  static const RE2 kJson(
      R"((?s)^(?:\s+|#[^\n]*\n|//[^\n]*\n|/\*.*?\*/)*\{\s*(?:["'}#/]|[\w.-]+\s*:))", RE2::Latin1);
  static const RE2 kKeys(R"((?s)^(?:\s+|#[^\n]*\n|---)*["']?[\w.-]+["']?[ \t]*:\s)", RE2::Latin1);
  SW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  // As pasted from a page.
  static const RE2 kFence(R"((?m)^```\w*[ \t]*$)", RE2::Latin1);
  std::string text = shell::Normalized(DecodeText(bytes));
  RE2::GlobalReplace(&text, kFence, "");
  if (text.size() > kLargest || text.find('\0') != std::string::npos) {
    return BadInput("it is not a launch script or a config; `calibrate` reads a trainer's log");
  }
  const bool json = RE2::PartialMatch(text, kJson);
  if (!json && !RE2::PartialMatch(text, kKeys)) {
    ReadScript(text, setup);
    return absl::OkStatus();
  }
  SW_ASSIGN_OR_RETURN(const Settings config, json ? ParseHjson(text) : ParseYaml(text));
  if (config.Find("per_device_train_batch_size") != nullptr) {
    ReadRecipe(config, setup);
  } else if (IsAccelerateConfig(config)) {
    ReadAccelerate(config, {}, setup);
  } else if (IsDeepSpeedConfig(config)) {
    ReadDeepSpeed(config, setup);
    ReadBatch(config, setup);
  } else if (config.Find("apiVersion") != nullptr) {
    SW_ASSIGN_OR_RETURN(const std::string script, ScriptOfManifest(text));
    ReadScript(script, setup);
  } else if (config.Find("graph_gzip") != nullptr) {
    return BadInput("this is a plan; give it with --plan");
  } else {
    return BadInput(
        "it has neither DeepSpeed's keys, such as zero_optimization, nor Accelerate's, ",
        "such as distributed_type; for another trainer, use --layout");
  }
  return absl::OkStatus();
}

}  // namespace

void ReadFileInto(const std::string& path, Setup& setup) {
  setup.folder.path = std::filesystem::path(path).parent_path();
  const absl::Status status = ReadContents(path, setup);
  setup.status.Update(status);
}

}  // namespace trainers

std::map<std::string, std::string> FilesNamedBy(const std::string& path) {
  trainers::Setup setup;
  trainers::ReadFileInto(path, setup);
  return std::move(setup.folder.read);
}

absl::Status ReadTrainerFile(const std::string& path,
                             const std::function<absl::Status()>& load_model,
                             v1::EvaluateRequest& request) {
  SW_ASSIGN_OR_RETURN(trainers::Setup setup, trainers::Setup::For(request));
  trainers::ReadFileInto(path, setup);
  return std::move(setup).Finish(Printable(path), load_model, request);
}

}  // namespace shardwright
