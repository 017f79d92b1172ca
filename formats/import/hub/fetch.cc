#include "formats/import/hub/fetch.h"

#include <chrono>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/hub/cache.h"
#include "formats/import/hub/request.h"
#include "formats/import/hub/settings.h"
#include "formats/io/json.h"

namespace shardwright::hub {
namespace {

// The name may have been meant as a path.
constexpr std::string_view kNoFile = "there is no such file, and ";

class Fetcher {
 public:
  explicit Fetcher(const Name& name)
      : name_(name), settings_(Settings::FromEnvironment()), cache_(settings_, name) {}

  absl::StatusOr<Config> Fetch() {
    const std::string commit = cache_.Commit();
    const std::optional<std::string> cached = cache_.Read(commit);
    const bool offline = !settings_.offline_variable.empty();
    if (cached && (offline || IsCommit(name_.revision))) return Config{*cached, commit};
    if (offline) {
      return BadInput(kNoFile, "the hub's cache at ", Quote(settings_.cache.string()),
                      " has no such model; ", settings_.offline_variable,
                      " asks for offline mode, so unset it to fetch the config");
    }
    SW_ASSIGN_OR_RETURN(token_, settings_.Token());
    const absl::StatusOr<Reply> head = Ask(Method::kHead, /*patient=*/!cached);
    if (cached && !head.ok() && !absl::IsCancelled(head.status()) && !is_gone_) {
      return Config{*cached, commit};
    }
    SW_RETURN_IF_ERROR(head.status());
    const std::optional<std::string> current = cache_.Read(head->commit);
    SW_ASSIGN_OR_RETURN(Config config, current ? Config{*current, head->commit} : Download(*head));
    if (cache_.Read(config.commit)) cache_.SetCommit(config.commit);
    return config;
  }

 private:
  absl::StatusOr<Config> Download(const Reply& head) {
    SW_ASSIGN_OR_RETURN(const Reply got, Ask(Method::kGet, /*patient=*/true));
    if (!LooksLikeJson(got.body)) {
      return BadInput("what ", settings_.Host(), " gave as its config.json is not JSON");
    }
    // The branch may have moved meanwhile. Mirrors name the commit only in answer to HEAD.
    const Reply& described = IsPlainName(got.commit) && got.commit != head.commit ? got : head;
    cache_.Write(described.commit, described.etag, got.body);
    return Config{got.body, described.commit};
  }

  // If `patient`, a hub that is busy is asked again after each pause.
  absl::StatusOr<Reply> Ask(Method method, bool patient) {
    constexpr std::chrono::milliseconds kFirstPause{500}, kLastPause{1000};
    for (auto pause = kFirstPause;; pause *= 2) {
      absl::StatusOr<Reply> reply = Request(method, name_, settings_, token_);
      if (absl::IsInvalidArgument(reply.status())) {
        return BadInput(kNoFile, reply.status().message());
      }
      SW_RETURN_IF_ERROR(reply.status());
      if (patient && pause <= kLastPause && (reply->status == 429 || reply->status >= 500)) {
        std::this_thread::sleep_for(pause);
        continue;
      }
      is_gone_ = reply->error_code == "RevisionNotFound" || reply->error_code == "EntryNotFound";
      if (reply->status != 200) return Refusal(*reply);
      if (method == Method::kGet || IsPlainName(reply->commit)) return reply;
      return BadInput(kNoFile, settings_.Host(), " does not answer as a hub does, with a commit; ",
                      "check HF_ENDPOINT and any proxy");
    }
  }

  absl::Status Refusal(const Reply& reply) const {
    const std::string& code = reply.error_code;
    const std::string& said = reply.error_message;
    if (code == "RevisionNotFound") {
      return BadInput("the model has no revision ", Quote(name_.revision),
                      "; give a branch, a tag or a commit");
    }
    if (code == "EntryNotFound") {
      return BadInput("the repository has no config.json; if it holds an adapter or converted ",
                      "weights, name the base model");
    }
    if (code == "GatedRepo") {
      return BadInput("the model is gated: ask for access at ", settings_.Host(), "/",
                      name_.repository, ", and ", TokenAdvice());
    }
    // The hub answers 401 for a missing model too, so that private ones stay secret.
    if (reply.status == 401 && !token_.empty() && code.empty() &&
        !absl::StrContains(said, "not found")) {
      return BadInput("the hub rejects the token in ", settings_.TokenSource(),
                      " as invalid or expired; replace or remove it");
    }
    if (code == "RepoNotFound" || reply.status == 401 || reply.status == 404) {
      return BadInput(kNoFile, "the model was not found on the hub at ", settings_.Host(),
                      "; check the name, or if it is private, ", TokenAdvice());
    }
    return BadInput(kNoFile, "the hub at ", settings_.Host(), " answered with the status ",
                    reply.status, said.empty() ? "" : ": " + Quote(WithoutToken(said)));
  }

  std::string TokenAdvice() const {
    if (!settings_.sends_token) return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN to send your token";
    if (token_.empty()) return "set HF_TOKEN or run `hf auth login`";
    return absl::StrCat("check that the token in ", settings_.TokenSource(), " may read it");
  }

  std::string WithoutToken(const std::string& text) const {
    return token_.empty() ? text : absl::StrReplaceAll(text, {{token_, "***"}});
  }

  const Name& name_;
  const Settings settings_;
  const Cache cache_;
  std::string token_;
  bool is_gone_ = false;  // The hub has the model, but says that it lacks this file.
};

}  // namespace

absl::StatusOr<Config> FetchConfig(const Name& name) { return Fetcher(name).Fetch(); }

}  // namespace shardwright::hub
