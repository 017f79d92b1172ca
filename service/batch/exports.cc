#include "service/batch/exports.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "service/flags/choices.h"
#include "service/flags/options.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright::batch {
namespace {

// Of the launcher if there is one, and else of the format. All others are JSON.
constexpr std::pair<std::string_view, std::string_view> kEndings[] = {
    {"torchrun", ".sh"}, {"slurm", ".sbatch"},  {"kubeflow", ".yaml"},
    {"megatron", ".sh"}, {"torchtitan", ".py"}, {"accelerate", ".yaml"},
    {"onnx", ".onnx"},   {"dot", ".dot"},       {"summary", ".txt"}};

// In its own spelling.
absl::StatusOr<std::string> Chosen(std::string_view key, const std::string& text,
                                   const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, Keyword(text), Keyword);
  if (found != choices.end()) return *found;
  return BadInput(key, " is ", Quote(text), "; use one of ", absl::StrJoin(choices, ", "),
                  Suggestion(text, choices));
}

}  // namespace

absl::StatusOr<std::string> ExportName(const JobLine& job) {
  if (job.export_format.empty()) return "";
  SW_ASSIGN_OR_RETURN(const std::string format,
                      Chosen("export", job.export_format, ChoicesOf("--format")));
  Arguments arguments;
  for (const JobLine::Flag& flag : job.launch) {
    arguments.options[flag.name] = {flag.value.value_or("")};
  }
  shardwright::v1::LaunchOptions launch;
  SW_RETURN_IF_ERROR(ReadOptions(arguments, launch));
  SW_ASSIGN_OR_RETURN(const std::string kind,
                      launch.launcher().empty()
                          ? format
                          : Chosen("launcher", launch.launcher(), ChoicesOf("--launcher")));
  std::string_view ending = ".json";
  for (const auto& [name, own] : kEndings) {
    if (name == kind) ending = own;
  }
  // Python cannot import a module with a dot in its name.
  return absl::StrCat(job.name, ending == ".py" ? "_" : ".", format, ending);
}

std::vector<std::string> ExportCommand(const JobLine& job, const std::filesystem::path& plan) {
  std::vector<std::string> command = {"export", "--format=" + job.export_format};
  if (Keyword(job.export_format) == "onnx") command.push_back("--model=" + job.model);
  for (const JobLine::Flag& flag : job.launch) command.push_back(flag.Argument());
  const auto has = [&](std::string_view name) {
    return std::ranges::count(job.launch, name, &JobLine::Flag::name) > 0;
  };
  if (has("launcher") && !has("job-name")) command.push_back("--job-name=" + job.name);
  command.insert(command.end(), {"--", plan.string()});
  return command;
}

}  // namespace shardwright::batch
