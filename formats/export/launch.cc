#include "formats/export/launch.h"

#include <algorithm>
#include <boost/locale/utf.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {
namespace {

// YAML ends a line at some of these, and forbids the others.
bool NeedsEscape(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || code == 0x2028 || code == 0x2029 ||
         code == 0xFEFF || code == 0xFFFE || code == 0xFFFF || code > 0x10FFFF;
}

// `escape` gets the code and the bytes of each character that needs it, or is one of `also`.
template <typename Escape>
std::string EscapeCharacters(std::string_view text, std::string_view also, const Escape& escape) {
  std::string result;
  for (const char* at = text.begin(); at != text.end();) {
    const char* const start = at;
    const char32_t code = boost::locale::utf::utf_traits<char>::decode(at, text.end());
    const std::string_view bytes(start, at);
    if (absl::StrContains(also, *start)) result += '\\';
    result += NeedsEscape(code) ? escape(code, bytes) : std::string(bytes);
  }
  return result;
}

std::string HexBytes(char32_t /*code*/, std::string_view bytes) {
  std::string text;
  for (const char c : bytes) absl::StrAppendFormat(&text, "\\x%02x", static_cast<uint8_t>(c));
  return text;
}

std::string JoinWords(const Words& words) {
  return absl::StrJoin(words, " ", [](std::string* out, const Word& x) { *out += x.shell(); });
}

std::string ExportLines(const Launch& launch) {
  std::string text;
  for (const auto& [name, value] : launch.environment) {
    absl::StrAppend(&text, "export ", name, "=", ShellQuote(value), "\n");
  }
  return text;
}

std::string ArgumentArray(const Launch& launch) {
  std::string text = launch.array + "=(\n";
  for (const Words& line : launch.arguments) absl::StrAppend(&text, "  ", JoinWords(line), "\n");
  return text + ")\n";
}

// The files, in the folder that the lines of `make_folder` name, and the arguments.
std::string Preparation(const Launch& launch, std::string_view make_folder) {
  std::string text;
  if (!launch.files.empty()) absl::StrAppend(&text, "\n", make_folder, "export LAUNCH_FILES\n");
  for (const auto& [name, content] : launch.files) {
    std::string end = "END_OF_FILE";
    while (absl::StrContains(content, end)) end += "_";
    absl::StrAppend(&text, "cat >", Word::File(name).shell(), " <<'", end, "'\n", content,
                    content.ends_with('\n') ? "" : "\n", end, "\n");
  }
  if (std::ranges::any_of(launch.files, [](const auto& x) { return x.name.ends_with(".py"); })) {
    text += "export PYTHONPATH=\"$LAUNCH_FILES${PYTHONPATH:+:$PYTHONPATH}\"\n";
  }
  return launch.arguments.empty() ? text : absl::StrCat(text, "\n", ArgumentArray(launch));
}

std::string StarterCommand(const Launch& launch, const LaunchSite& site) {
  if (!launch.starter.empty()) return "exec " + JoinWords(launch.starter);
  return absl::StrFormat(R"(exec torchrun --nnodes %d --nproc-per-node %d --node-rank "$NODE_RANK")"
                         R"( --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT")",
                         site.nodes, site.devices_per_node);
}

// On a line of its own. The script's arguments come last, so they override.
std::string ProgramCall(const Launch& launch) {
  const std::string array = launch.arguments.empty() ? "" : " \"${" + launch.array + "[@]}\"";
  return absl::StrCat(" \\\n  ", JoinWords(launch.program), array, " \"$@\"\n");
}

std::string TorchrunScript(const Launch& launch, const LaunchSite& site,
                           const std::string& comments) {
  std::string text = "#!/usr/bin/env bash\n" + comments;
  if (site.nodes > 1) {
    absl::StrAppend(&text, "# Run it on each of ", site.nodes, " nodes, with NODE_RANK from 0 to ",
                    site.nodes - 1, " and MASTER_ADDR naming node 0.\n");
  }
  absl::StrAppend(&text, "set -euo pipefail\n", ExportLines(launch),
                  Preparation(launch, "LAUNCH_FILES=$(mktemp -d)\n"),
                  "\nMASTER_PORT=${MASTER_PORT:-29500}\n");
  if (site.nodes == 1) {
    text += "MASTER_ADDR=localhost\nNODE_RANK=0\n";
  } else {
    absl::StrAppendFormat(&text, R"(NODE_RANK=${NODE_RANK:-0}
if [ "$NODE_RANK" = 0 ]; then
  MASTER_ADDR=${MASTER_ADDR:-$HOSTNAME}
  echo "Node 0 of %d waits for the others. Run this there with NODE_RANK set, and MASTER_ADDR=$MASTER_ADDR" >&2
fi
: "${MASTER_ADDR:?set it to the address of node 0}"
)",
                          site.nodes);
  }
  return text + StarterCommand(launch, site) + ProgramCall(launch);
}

// As Kubernetes names the devices. Empty for a host's own processors.
std::string_view DeviceResource(std::string_view device) {
  constexpr std::pair<std::string_view, std::string_view> kResources[] = {
      {"mi", "amd.com/gpu"},
      {"ascend", "huawei.com/Ascend910"},
      {"tpu", "google.com/tpu"},
      {"cpu", ""}};
  for (const auto& [start, resource] : kResources) {
    if (absl::StartsWithIgnoreCase(device, start)) return resource;
  }
  return "nvidia.com/gpu";
}

std::string SlurmScript(const Launch& launch, const LaunchSite& site, const std::string& comments) {
  const std::string name = JobName("slurm", site.name);
  std::string text = absl::StrFormat(
      "#!/usr/bin/env bash\n#SBATCH --job-name=%s\n#SBATCH --nodes=%d\n#SBATCH "
      "--ntasks-per-node=1\n",
      name, site.nodes);
  if (!DeviceResource(site.device).empty()) {
    absl::StrAppend(&text, "#SBATCH --gpus-per-node=", site.devices_per_node, "\n");
  }
  const std::string on_node =
      absl::StrCat("NODE_RANK=${SLURM_NODEID:-0}; ", StarterCommand(launch, site), " \"$@\"");
  absl::StrAppend(
      &text, "#SBATCH --exclusive\n#SBATCH --mem=0\n", comments,
      "# Submit it from a folder that all nodes share, with your --partition, --account and "
      "--time.\nset -euo pipefail\n",
      ExportLines(launch),
      Preparation(launch, "LAUNCH_FILES=$(mktemp -d \"$PWD/" + name + ".XXXXXX\")\n"),
      "\nMASTER_ADDR=$(scontrol show hostnames \"$SLURM_JOB_NODELIST\" | sed -n 1p)\n"
      "export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}\n"
      "srun --kill-on-bad-exit=1 bash -c ",
      ShellQuote(on_node), " bash", ProgramCall(launch));
  return text;
}

// Kubernetes replaces $(NAME) and $$ in a container's command and environment.
std::string WithoutExpansion(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    if (rest.starts_with("$$") || rest.starts_with("$(")) result += '$';
    result += text[i];
  }
  return result;
}

// NCCL and the data loaders need more shared memory than a container has.
constexpr std::string_view kSharedMemoryPatch = R"(  runtimePatches:
    - manager: shardwright.dev/launch
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        volumes:
                          - {name: shm, emptyDir: {medium: Memory}}
                        containers:
                          - name: node
                            volumeMounts:
                              - {name: shm, mountPath: /dev/shm}
)";

std::string KubeflowJob(const Launch& launch, const LaunchSite& site, const std::string& comments) {
  std::string text = absl::StrFormat(
      R"(%s# Add your data's volumes beside shm, and your network's devices to the limits.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: %s
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: %s
    numNodes: %d
    numProcPerNode: %d
)",
      comments, JsonQuote(JobName("kubeflow", site.name)), JsonQuote(launch.image), site.nodes,
      site.devices_per_node);
  if (const std::string_view resource = DeviceResource(site.device); !resource.empty()) {
    absl::StrAppendFormat(&text, "    resourcesPerNode:\n      limits:\n        %s: %d\n", resource,
                          site.devices_per_node);
  }
  if (!launch.environment.empty()) text += "    env:\n";
  for (const auto& [name, value] : launch.environment) {
    absl::StrAppend(&text, "      - name: ", name,
                    "\n        value: ", JsonQuote(WithoutExpansion(value)), "\n");
  }
  const std::string script = absl::StrCat(
      "set -euo pipefail\n",
      Preparation(launch, "LAUNCH_FILES=${TMPDIR:-/tmp}/launch\nmkdir -p \"$LAUNCH_FILES\"\n"),
      "\nNODE_RANK=${PET_NODE_RANK:-0}\nMASTER_ADDR=${PET_MASTER_ADDR:-localhost}\n",
      "MASTER_PORT=${PET_MASTER_PORT:-29500}\n", StarterCommand(launch, site), ProgramCall(launch));
  text += "    command:\n      - bash\n      - -c\n      - |\n";
  const std::string literal = WithoutExpansion(absl::StripTrailingAsciiWhitespace(script));
  for (const std::string_view line : absl::StrSplit(literal, '\n')) {
    absl::StrAppend(&text, line.empty() ? "" : "        ", line, "\n");
  }
  return absl::StrCat(text, kSharedMemoryPatch);
}

}  // namespace

std::string ShellQuote(std::string_view text) {
  const auto is_bare = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-+=.,:/@%", c);
  };
  if (!text.empty() && std::ranges::all_of(text, is_bare)) return std::string(text);
  if (EscapeCharacters(text, "", HexBytes) != text) {
    return "$'" + EscapeCharacters(text, "\\'", HexBytes) + "'";
  }
  return "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}}) + "'";
}

std::string JsonQuote(std::string_view text) {
  const auto escape = [](char32_t code, std::string_view /*bytes*/) {
    return absl::StrFormat("\\u%04x", code > 0xFFFF ? 0xFFFDU : uint32_t{code});
  };
  return '"' + EscapeCharacters(text, "\\\"", escape) + '"';
}

std::string CommentLine(std::string_view text) {
  return "# " + EscapeCharacters(text, "", HexBytes) + "\n";
}

Word Word::File(std::string_view name) {
  Word word;
  word.shell_ = "\"$LAUNCH_FILES\"/" + ShellQuote(name);
  return word;
}

Word Word::Variable(std::string_view name) {
  Word word;
  word.shell_ = absl::StrCat("\"$", name, "\"");
  return word;
}

std::string JobName(std::string_view launcher, std::string_view text) {
  // A pod's name adds its job, its index and a hash, and is a label of 63 characters at most.
  const bool label = Keyword(launcher) == "kubeflow";
  const size_t longest = label ? 40 : 200;
  std::string name;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || (!label && (c == '_' || c == '.'))) {
      name += label ? absl::ascii_tolower(c) : c;
    } else if (!name.empty() && !name.ends_with('-')) {
      name += '-';
    }
  }
  if (name.empty() || (label && !absl::ascii_isalpha(name[0]))) name.insert(0, "train-");
  name.resize(std::min(name.size(), longest));
  if (name.ends_with('-')) name.pop_back();
  return name;
}

std::string ToSourcedFile(const Launch& launch) {
  return ExportLines(launch) + ArgumentArray(launch);
}

absl::StatusOr<std::string> ToLaunchText(std::string_view launcher, const Launch& launch,
                                         const LaunchSite& site, const std::string& comments) {
  const std::string name = Keyword(launcher);
  if (name == "torchrun") return TorchrunScript(launch, site, comments);
  if (name == "slurm") return SlurmScript(launch, site, comments);
  if (name == "kubeflow") return KubeflowJob(launch, site, comments);
  return CheckLauncher(launcher);
}

absl::Status CheckLauncher(std::string_view launcher) {
  const std::vector<std::string> known = {"torchrun", "slurm", "kubeflow"};
  if (std::ranges::count(known, Keyword(launcher)) > 0) return absl::OkStatus();
  return BadInput("--launcher is ", Quote(launcher), "; use torchrun, slurm or kubeflow",
                  Suggestion(launcher, known));
}

}  // namespace shardwright
