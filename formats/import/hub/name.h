#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace shardwright::hub {

// A model on the hub. Both parts are safe as relative paths.
struct Name {
  std::string repository;  // owner/name
  std::string revision;    // A branch, a tag or a commit.
};

// Reads `owner/name` or `owner/name@revision`. Nothing if the text is a path: it exists in
// `folder`, or ends as a file's name does, or is no name that the hub could have.
std::optional<Name> ParseName(std::string_view text, const std::filesystem::path& folder);

// A whole hash, whose files never change.
bool IsCommit(std::string_view revision);

}  // namespace shardwright::hub
