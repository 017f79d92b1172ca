#include "service/flags/choices.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "costmodel/profiles/devices.h"
#include "costmodel/profiles/runtimes.h"
#include "graph/recipe.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

std::vector<std::string> ChoicesOf(std::string_view flag) {
  if (flag == "--optimizer") return ChoicesOf(*v1::Optimizer_descriptor());
  if (flag == "--frozen-dtype") return ChoicesOf(*v1::FrozenDtype_descriptor());
  if (flag == "--grad-dtype" || flag == "--optimizer-state") return {"fp32", "bf16"};
  if (flag == "--feed") return {"rows", "batch"};
  if (flag == "--framework") return {"megatron", "torchtitan", "paddle", "mindspore", "onnx"};
  if (flag == "--launcher") return {"torchrun", "slurm", "kubeflow"};
  if (flag == "--format") {
    return {"megatron",   "torchtitan", "deepspeed",
            "accelerate", "jax",        "torch",
            "paddle",     "mindspore",  "mindspore-strategy",
            "onnx",       "schedule",   "inputs",
            "trace",      "dot",        "json",
            "summary"};
  }
  std::vector<std::string> names;
  if (flag == "--dtype") {
    names = {"f64", "f32", "f16"};
    for (const RecipeFacts& recipe : kRecipes) names.emplace_back(recipe.name);
  } else if (flag == "--runtime") {
    for (const Runtime& runtime : KnownRuntimes()) names.push_back(runtime.name);
  }
  return names;
}

std::vector<std::string> ChoicesOf(const google::protobuf::EnumDescriptor& type) {
  const size_t prefix = absl::StripSuffix(type.value(0)->name(), "UNSPECIFIED").size();
  std::vector<std::string> names;
  for (int i = 1; i < type.value_count(); ++i) {
    const std::string name = absl::AsciiStrToLower(type.value(i)->name().substr(prefix));
    names.push_back(absl::StrReplaceAll(name, {{"_", "-"}}));
  }
  return names;
}

std::vector<std::string> DeviceNames() {
  std::vector<std::string> names;
  for (const KnownDevice& known : KnownDevices()) names.push_back(known.device.name);
  return names;
}

}  // namespace shardwright
