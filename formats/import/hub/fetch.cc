#include "formats/import/hub/fetch.h"

#include <chrono>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/hub/cache.h"
#include "formats/import/hub/request.h"
#include "formats/import/hub/settings.h"
#include "formats/io/digest.h"
#include "formats/io/json.h"

namespace shardwright::hub {
namespace {

// The name may have been meant as a path.
constexpr std::string_view kNoFile = "there is no such file, and ";

// 501 is how a server says that it does not know the method.
bool IsBusy(const Reply& reply) {
  return reply.status == 429 || (reply.status >= 500 && reply.status != 501);
}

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
    absl::StatusOr<Config> config = FetchCurrent(/*patient=*/!cached);
    if (cached && !config.ok() && !absl::IsCancelled(config.status()) && !is_outdated_) {
      return Config{*cached, commit};
    }
    return config;
  }

 private:
  // The answer to HEAD spares the download, or names a refusal. A mirror's may do neither.
  absl::StatusOr<Config> FetchCurrent(bool patient) {
    SW_ASSIGN_OR_RETURN(Reply head, Ask(Method::kHead, patient));
    if (head.status != 200 && (IsBusy(head) || !head.error_code.empty())) return Refusal(head);
    if (head.status != 200 || !IsPlainName(head.commit)) head = {};
    if (std::optional<std::string> current = cache_.Read(head.commit)) {
      cache_.SetCommit(head.commit);
      return Config{*std::move(current), head.commit};
    }
    is_outdated_ = !head.commit.empty();
    SW_ASSIGN_OR_RETURN(const Reply got, Ask(Method::kGet, patient || is_outdated_));
    if (got.status != 200) return Refusal(got);
    // The branch may have moved meanwhile. Some mirrors name the commit only in answer to HEAD.
    const Reply& described = IsPlainName(got.commit) && got.commit != head.commit ? got : head;
    if (described.commit.empty()) return KeepWithoutCommit(got.body);
    if (!LooksLikeJson(got.body)) {
      return BadInput("what ", settings_.Host(), " gave as its config.json is not JSON");
    }
    return Keep({got.body, described.commit}, described.etag);
  }

  Config Keep(Config config, const std::string& etag) const {
    cache_.Write(config.commit, etag, config.text);
    if (cache_.Read(config.commit)) cache_.SetCommit(config.commit);
    return config;
  }

  // From a plain file server. Its digest stands for the commit, but never displaces a real one,
  // through which transformers finds the weights.
  absl::StatusOr<Config> KeepWithoutCommit(const std::string& text) const {
    if (!LooksLikeJson(text) ||
        !(absl::StrContains(text, "model_type") || absl::StrContains(text, "architectures"))) {
      return BadInput(kNoFile, settings_.Host(), " does not answer as a hub does, with a config; ",
                      "check HF_ENDPOINT and any proxy");
    }
    if (IsCommit(name_.revision)) return Keep({text, name_.revision}, "");
    Config config{text, Digest(text)};
    return IsCommit(cache_.Commit()) ? config : Keep(config, "");
  }

  // If `patient`, a hub that is busy is asked again after each pause.
  absl::StatusOr<Reply> Ask(Method method, bool patient) const {
    constexpr std::chrono::milliseconds kFirstPause{500}, kLastPause{1000};
    for (auto pause = kFirstPause;; pause *= 2) {
      absl::StatusOr<Reply> reply = Request(method, name_, settings_, token_);
      if (absl::IsInvalidArgument(reply.status())) {
        return BadInput(kNoFile, reply.status().message());
      }
      if (!reply.ok() || !patient || pause > kLastPause || !IsBusy(*reply)) return reply;
      std::this_thread::sleep_for(pause);
    }
  }

  absl::Status Refusal(const Reply& reply) {
    const std::string& code = reply.error_code;
    is_outdated_ |= code == "RevisionNotFound" || code == "EntryNotFound";
    if (code == "RevisionNotFound") {
      return BadInput("the model has no revision ", Quote(name_.revision),
                      "; give a branch, a tag or a commit");
    }
    if (code == "EntryNotFound") {
      return BadInput("the repository has no config.json; if it holds an adapter or converted ",
                      "weights, name the base model");
    }
    // A mirror may drop the code, and keep only the words.
    const bool denied = code.empty() && (reply.status == 401 || reply.status == 403);
    const std::string words = absl::AsciiStrToLower(reply.error_message + reply.body);
    const auto says = [&](std::string_view part) {
      return denied && absl::StrContains(words, part);
    };
    // The hub answers 401 for a missing model too, so that private ones stay secret.
    if (code == "RepoNotFound" || reply.status == 404 || says("not found") ||
        says("invalid username")) {
      return BadInput(kNoFile, "the model was not found on the hub at ", settings_.Host(),
                      "; check the name", name_.revision == "main" ? "" : " and the revision",
                      ", or if it is private, ", TokenAdvice());
    }
    const std::string ask = absl::StrCat("ask for access at ", settings_.Host(), "/",
                                         name_.repository, ", and ", TokenAdvice());
    if (code == "GatedRepo" || says("gated") || says("restricted")) {
      return BadInput("the model is gated: ", ask);
    }
    if (reply.status == 401 && !token_.empty() && (says("credentials") || says("token"))) {
      return BadInput("the hub rejects the token in ", settings_.TokenSource(),
                      " as invalid or expired; replace or remove it");
    }
    const std::string& said = reply.error_message;
    return BadInput(kNoFile, "the hub at ", settings_.Host(), " answered with the status ",
                    reply.status, said.empty() ? "" : ": " + Quote(WithoutToken(said)),
                    denied && reply.status == 401 ? ", as it does if a model is not found" : "",
                    denied ? "; if the model is gated or private, " + ask : "");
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
  bool is_outdated_ = false;  // The hub has said that the cached copy is not the current one.
};

}  // namespace

absl::StatusOr<Config> FetchConfig(const Name& name) { return Fetcher(name).Fetch(); }

}  // namespace shardwright::hub
