#include "service/batch/fingerprint.h"

#include <algorithm>
#include <set>

#include "base/limits.h"
#include "base/status.h"
#include "formats/import/local_cluster.h"
#include "formats/import/readers.h"
#include "formats/import/trainers/read.h"
#include "formats/io/byte_stream.h"
#include "formats/io/digest.h"
#include "formats/io/file.h"

namespace shardwright::batch {
namespace {

std::string Joined(const std::vector<JobLine::Flag>& flags) {
  std::string all;
  for (const JobLine::Flag& flag : flags) all += flag.Argument() + '\0';
  return all;
}

}  // namespace

namespace fs = std::filesystem;

fs::path ModelOf(const JobLine& job, const fs::path& folder) {
  return ModelFile((folder / job.model).string());
}

absl::StatusOr<std::string> Fingerprints::Of(const JobLine& job) {
  SW_ASSIGN_OR_RETURN(const std::string program, ProgramDigest());
  SW_ASSIGN_OR_RETURN(const std::string model, OfModel(job));
  const fs::path cluster_file = folder_ / job.cluster;
  const bool is_file = IsClusterFile(cluster_file);
  std::string described = job.cluster;
  if (!is_file && job.cluster == kLocalCluster) {
    SW_ASSIGN_OR_RETURN(const auto local, At(job.cluster, DescribeLocalCluster()));
    described = local.SerializeAsString();
  }
  SW_ASSIGN_OR_RETURN(
      const std::string cluster,
      is_file ? At(Printable(cluster_file.string()), OfFile(cluster_file)) : Digest(described));
  std::string all = absl::StrCat(program, model, cluster);
  if (!job.from.empty()) {
    const fs::path file = folder_ / job.from;
    SW_ASSIGN_OR_RETURN(const std::string digest, At(Printable(file.string()), OfFile(file)));
    all += digest;
    for (const auto& [name, text] : FilesNamedBy(file)) all += Digest(text);
  }
  return Digest(all + Joined(job.flags));
}

absl::StatusOr<std::string> Fingerprints::OfExport(const JobLine& job, const fs::path& plan) {
  SW_ASSIGN_OR_RETURN(const std::string program, ProgramDigest());
  SW_ASSIGN_OR_RETURN(const std::string bytes, At(Printable(plan.string()), ReadFile(plan)));
  return Digest(program + Digest(bytes) + Joined(job.launch));
}

std::string Fingerprints::Pinned(const JobLine& job) {
  const std::optional<hub::Name> name = hub::ParseName(job.model, folder_);
  if (!name) return job.model;
  const hub::Config config = Fetched(*name).value_or(hub::Config());
  return hub::IsCommit(config.commit) ? name->repository + "@" + config.commit : job.model;
}

// A model's own code counts too, if it may run.
absl::StatusOr<std::string> Fingerprints::OfModel(const JobLine& job) {
  const bool trusted = std::ranges::count(job.flags, "trust-remote-code", &JobLine::Flag::name) > 0;
  if (const std::optional<hub::Name> name = hub::ParseName(job.model, folder_)) {
    SW_ASSIGN_OR_RETURN(const hub::Config config, At(Printable(job.model), Fetched(*name)));
    return Digest(config.text) + (trusted ? config.commit : "");
  }
  const fs::path file = ModelOf(job, folder_);
  SW_ASSIGN_OR_RETURN(std::string digests, At(Printable(file.string()), OfFile(file)));
  if (!trusted) return digests;
  std::set<fs::path> code;
  std::error_code error;
  for (fs::directory_iterator each(file.parent_path(), error), end; !error && each != end;
       each.increment(error)) {
    if (each->path().extension() == ".py") code.insert(each->path());
  }
  for (const fs::path& path : code) digests += OfFile(path).value_or("");
  return digests;
}

absl::StatusOr<hub::Config> Fingerprints::Fetched(const hub::Name& name) {
  const std::scoped_lock lock(mutex_);
  const auto [known, added] = configs_.try_emplace(name.repository + "@" + name.revision);
  if (added) known->second = hub::FetchConfig(name);
  return known->second;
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
