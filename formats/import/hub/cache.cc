#include "formats/import/hub/cache.h"

#include <re2/re2.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "formats/io/digest.h"
#include "formats/io/file.h"
#include "formats/io/temporary_file.h"

namespace shardwright::hub {
namespace {

namespace fs = std::filesystem;

bool Store(const fs::path& path, std::string_view contents) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  TemporaryFile file(path);
  return file.Open().ok() && file.Write(contents).ok() && file.Commit().ok();
}

}  // namespace

bool IsPlainName(std::string_view text) {
  static const LazyRE2 kPlain = {R"([\w-]{1,128})"};
  return RE2::FullMatch(text, *kPlain);
}

Cache::Cache(const Settings& settings, const Name& name)
    : folder_(settings.cache / ("models--" + absl::StrReplaceAll(name.repository, {{"/", "--"}}))),
      revision_(name.revision),
      links_(settings.links) {}

std::string Cache::Commit() const {
  if (IsCommit(revision_)) return revision_;
  // Without a ref, the revision may name a snapshot itself, as it may for transformers.
  std::string commit = ReadFile(folder_ / "refs" / revision_).value_or(revision_);
  absl::StripAsciiWhitespace(&commit);
  return IsPlainName(commit) ? commit : "";
}

void Cache::SetCommit(const std::string& commit) const {
  if (!IsCommit(revision_) && commit != Commit()) Store(folder_ / "refs" / revision_, commit);
}

std::optional<std::string> Cache::Read(const std::string& commit) const {
  if (!IsPlainName(commit)) return std::nullopt;
  absl::StatusOr<std::string> text = ReadFile(Snapshot(commit));
  return text.ok() ? std::optional(*std::move(text)) : std::nullopt;
}

void Cache::Write(const std::string& commit, const std::string& etag, std::string_view text) const {
  const fs::path snapshot = Snapshot(commit);
  const fs::path blob = fs::path("blobs") / (IsPlainName(etag) ? etag : Digest(text));
  if (links_ && Store(folder_ / blob, text)) {
    std::error_code error;
    fs::create_directories(snapshot.parent_path(), error);
    fs::create_symlink("../.." / blob, snapshot, error);
  }
  if (Read(commit) != text) Store(snapshot, text);  // Not every file system has links.
}

fs::path Cache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit / "config.json";
}

}  // namespace shardwright::hub
