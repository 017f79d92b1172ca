#include "formats/import/hub/request.h"

#include <curl/curl.h>

#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright::hub {
namespace {

constexpr size_t kMaxConfigBytes = 32 << 20;  // The labels of 21,000 classes take 2 MiB.
constexpr int64_t kMostRedirects = 10;

size_t AppendToBody(const char* data, size_t /*one*/, size_t size, void* target) {
  std::string& body = *static_cast<std::string*>(target);
  if (body.size() + size > kMaxConfigBytes) return CURL_WRITEFUNC_ERROR;
  body.append(data, size);
  return size;
}

int StopIfInterrupted(void*, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return Interrupted() ? 1 : 0;
}

std::string UrlOf(CURL* curl, const Name& name, const Settings& settings) {
  const std::unique_ptr<char, void (*)(void*)> revision(
      curl_easy_escape(curl, name.revision.c_str(), 0), curl_free);
  return absl::StrCat(settings.endpoint, "/", name.repository, "/resolve/", revision.get(),
                      "/config.json");
}

// `response` counts from 0 along the redirects, and -1 is the last.
std::string HeaderOf(CURL* curl, const char* name, int response = -1) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, response, &header) == CURLHE_OK
             ? header->value
             : "";
}

// The hub describes a file in the redirect that leads to it.
std::string FirstHeaderOf(CURL* curl, const char* name) {
  for (int response = 0; response <= kMostRedirects; ++response) {
    if (std::string value = HeaderOf(curl, name, response); !value.empty()) return value;
  }
  return "";
}

std::string EtagOf(CURL* curl) {
  std::string etag = FirstHeaderOf(curl, "X-Linked-Etag");
  if (etag.empty()) etag = HeaderOf(curl, "ETag");
  std::erase(etag, '"');
  return std::string(absl::StripPrefix(etag, "W/"));
}

// In libcurl's fixed words, since its detailed ones may quote a proxy's password.
absl::Status TransferError(CURLcode code, const Settings& settings) {
  if (code == CURLE_ABORTED_BY_CALLBACK) return absl::CancelledError("interrupted");
  if (code == CURLE_WRITE_ERROR) {
    return BadInput("its config.json at ", settings.Host(), " is over the limit of ",
                    kMaxConfigBytes >> 20, " MiB");
  }
  const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  return BadInput("the hub at ", settings.Host(), " could not be reached (",
                  curl_easy_strerror(code), ")",
                  untrusted ? "; SSL_CERT_FILE names the certificate authorities to trust" : "");
}

}  // namespace

absl::StatusOr<Reply> Request(Method method, const Name& name, const Settings& settings,
                              const std::string& token) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  if (handle == nullptr) return absl::InternalError("libcurl could not start");
  CURL* const curl = handle.get();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      token.empty() ? nullptr
                    : curl_slist_append(nullptr, ("Authorization: Bearer " + token).c_str()),
      curl_slist_free_all);
  const bool plain = absl::StartsWithIgnoreCase(settings.endpoint, "http://");
  const bool head = method == Method::kHead;
  Reply reply;
  curl_easy_setopt(curl, CURLOPT_URL, UrlOf(curl, name, settings).c_str());
  curl_easy_setopt(curl, CURLOPT_DEFAULT_PROTOCOL, "https");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, plain ? "http,https" : "https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, head ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardwright");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMostRedirects);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, head ? settings.head_seconds : settings.get_seconds);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // It does not wait for a name server that hangs.
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, StopIfInterrupted);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, AppendToBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply.body);
  for (const auto& [option, path] : {std::pair(CURLOPT_CAINFO, settings.ca_file),
                                     std::pair(CURLOPT_CAPATH, settings.ca_folder)}) {
    curl_easy_setopt(curl, option, path.empty() ? nullptr : path.c_str());
  }
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    return TransferError(code, settings);
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  reply.commit = FirstHeaderOf(curl, "X-Repo-Commit");
  reply.etag = EtagOf(curl);
  reply.error_code = HeaderOf(curl, "X-Error-Code");
  reply.error_message = HeaderOf(curl, "X-Error-Message");
  // A store that the hub redirects to may have signed its address for GET alone.
  if (head && !FirstHeaderOf(curl, "X-Linked-Etag").empty()) reply.status = 200;
  return reply;
}

}  // namespace shardwright::hub
