#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <functional>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "formats/import/trainers/settings.h"

namespace shardwright::trainers {
namespace {

// Aliases let a short file have any number of nodes, or a cycle.
class YamlWalk {
 public:
  using Visit = std::function<void(const std::string& path, const YAML::Node& node)>;

  static absl::Status Over(const std::string& text, const Visit& visit) {
    YamlWalk walk;
    try {
      for (const std::string_view document : absl::StrSplit(text, "\n---")) {
        const size_t start = document.data() - text.data();
        walk.lines_before_ = std::ranges::count(std::string_view(text).substr(0, start), '\n');
        walk.Enter("", YAML::Load(std::string(document)), visit, 0);
        if (walk.bytes_ > kMostBytes) return BadInput("the YAML is too large, or nested too far");
      }
    } catch (const YAML::Exception& error) {
      // What follows a colon is the file's own text.
      return BadInput("invalid YAML, at line ", walk.lines_before_ + error.mark.line + 1, ": ",
                      error.msg.substr(0, error.msg.find(':')));
    }
    return absl::OkStatus();
  }

 private:
  void Enter(const std::string& path, const YAML::Node& node, const Visit& visit, int depth) {
    constexpr size_t kBytesOfNode = 256;
    bytes_ += depth > kMaxNesting ? kMostBytes : kBytesOfNode + path.size() + node.Scalar().size();
    if (bytes_ > kMostBytes) return;
    visit(path, node);
    for (const auto& child : node) {
      if (node.IsMap()) {
        const std::string& key = child.first.Scalar();
        Enter(key == "<<" ? path : absl::StrCat(path, path.empty() ? "" : ".", key), child.second,
              visit, depth + 1);
      } else {
        Enter(path, child, visit, depth + 1);
      }
    }
  }

  static constexpr size_t kMostBytes = 16 << 20;
  size_t bytes_ = 0;
  int64_t lines_before_ = 0;
};

std::string ShellWord(const YAML::Node& node) {
  constexpr size_t kLongest = 1 << 20;
  // Kubernetes reads $$ as one sign.
  const std::string text = node.IsDefined() ? node.Scalar().substr(0, kLongest) : "";
  return "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}, {"$$", "$"}}) + "'";
}

}  // namespace

absl::StatusOr<Settings> ParseYaml(const std::string& text) {
  Settings settings;
  SW_RETURN_IF_ERROR(YamlWalk::Over(text, [&](const std::string& path, const YAML::Node& node) {
    if (!node.IsScalar()) return;
    // A list keeps all its items, and of a repeated key the last counts.
    Setting& setting = settings[Keyword(path)];
    setting.name = path;
    setting.values.push_back(node.Scalar());
    std::swap(setting.values.front(), setting.values.back());
  }));
  return settings;
}

absl::StatusOr<std::string> ScriptOfManifest(const std::string& text) {
  constexpr size_t kLongestScript = 4 << 20;
  std::string script;
  const auto add = [&](const std::string& part) {
    if (script.size() < kLongestScript) script += part;
  };
  SW_RETURN_IF_ERROR(YamlWalk::Over(text, [&](const std::string&, const YAML::Node& node) {
    if (!node.IsMap() || (!node["command"] && !node["args"])) return;
    for (const YAML::Node& each : node["env"]) {
      if (!each.IsMap() || !each["value"]) continue;
      add(absl::StrCat("export ", ShellWord(each["name"]), "=", ShellWord(each["value"]), "; "));
    }
    for (const char* key : {"command", "args"}) {
      for (const YAML::Node& word : node[key]) add(ShellWord(word) + " ");
    }
    add("\n");
  }));
  return script;
}

}  // namespace shardwright::trainers
