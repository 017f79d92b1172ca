#include "service/batch/fingerprint.h"

#include "base/limits.h"
#include "base/status.h"
#include "formats/import/readers.h"
#include "formats/io/byte_stream.h"
#include "formats/io/digest.h"

namespace shardwright::batch {

namespace fs = std::filesystem;

fs::path ModelOf(const JobLine& job, const fs::path& folder) {
  return ModelFile((folder / job.model).string());
}

absl::StatusOr<std::string> Fingerprints::Of(const JobLine& job) {
  SW_ASSIGN_OR_RETURN(const std::string program, ProgramDigest());
  const fs::path model_file = ModelOf(job, folder_);
  SW_ASSIGN_OR_RETURN(const std::string model,
                      At(Printable(model_file.string()), OfFile(model_file)));
  const fs::path cluster_file = folder_ / job.cluster;
  const bool is_file = IsClusterFile(cluster_file);
  SW_ASSIGN_OR_RETURN(
      const std::string cluster,
      is_file ? At(Printable(cluster_file.string()), OfFile(cluster_file)) : Digest(job.cluster));
  std::string all = absl::StrCat(program, model, cluster);
  for (const JobLine::Flag& flag : job.flags) {
    absl::StrAppend(&all, flag.name, "=", flag.value.value_or(""));
    all += '\0';
  }
  return Digest(all);
}

absl::StatusOr<std::string> Fingerprints::OfFile(const fs::path& path) {
  std::error_code error;
  if (fs::is_other(path, error)) return BadInput("a batch needs a file, not a pipe or a device");
  const Version version = {path, fs::file_size(path, error), fs::last_write_time(path, error)};
  const std::scoped_lock lock(mutex_);
  if (const auto known = digests_.find(version); known != digests_.end()) return known->second;
  SW_ASSIGN_OR_RETURN(ByteStream stream, OpenFile(path, kMaxFileBytes));
  SW_ASSIGN_OR_RETURN(const std::string digest, DigestOf(std::move(stream)));
  return digests_[version] = digest;
}

}  // namespace shardwright::batch
