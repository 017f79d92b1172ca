#include "formats/import/hub/name.h"

#include <re2/re2.h>

#include "absl/strings/match.h"

namespace shardwright::hub {

std::optional<Name> ParseName(std::string_view text, const std::filesystem::path& folder) {
  std::error_code error;
  if (symlink_status(folder / text, error).type() != std::filesystem::file_type::not_found) {
    return std::nullopt;
  }
  // What follows the @ is a name that git allows for a branch or a tag.
  static const LazyRE2 kName = {R"((\w(?:[\w.-]{0,94}\w)?/\w(?:[\w.-]{0,94}\w)?))"
                                R"((?:@([^\x00-\x20\x7f~^:?*\[\\]{1,255}))?)"};
  static const LazyRE2 kBadRevision = {R"(^[/.]|/$|//|/\.)"};
  static const LazyRE2 kFile = {
      R"((?i)\.(jsonl?|onnx|pb|binpb|txtpb|pbtxt|graph|pdmodel|mindir|gz|zip|txt|ya?ml|csv|py|)"
      R"(bin|pth?|safetensors|gguf|git)$)"};
  Name name;
  if (!RE2::FullMatch(text, *kName, &name.repository, &name.revision) ||
      RE2::PartialMatch(text, *kFile) || RE2::PartialMatch(name.revision, *kBadRevision) ||
      absl::StrContains(text, "..") || absl::StrContains(name.repository, "--")) {
    return std::nullopt;
  }
  if (name.revision.empty()) name.revision = "main";
  return name;
}

bool IsCommit(std::string_view revision) {
  static const LazyRE2 kHash = {"[0-9a-f]{40}"};
  return RE2::FullMatch(revision, *kHash);
}

}  // namespace shardwright::hub
