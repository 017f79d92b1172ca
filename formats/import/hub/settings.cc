#include "formats/import/hub/settings.h"

#include <pwd.h>
#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/file.h"

namespace shardwright::hub {
namespace {

namespace fs = std::filesystem;

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

// The name of the first that is set, or nothing.
std::string FirstSet(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (!absl::StripAsciiWhitespace(Variable(name)).empty()) return name;
  }
  return "";
}

bool IsOn(const std::string& name) {
  const std::string value = absl::AsciiStrToUpper(Variable(name));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

// Some set a huge number to mean no limit, which libcurl would refuse.
int64_t TimeoutSeconds(const std::string& name) {
  constexpr int64_t kUsual = 10;
  constexpr double kDay = 24 * 3600;
  double seconds = 0;
  if (!absl::SimpleAtod(Variable(name), &seconds) || !(seconds > 0)) return kUsual;
  return static_cast<int64_t>(std::clamp(seconds, 1.0, kDay));
}

std::string Home() {
  if (std::string home = Variable("HOME"); !home.empty()) return home;
  std::array<char, 4096> text;
  passwd entry = {};
  passwd* found = nullptr;
  getpwuid_r(getuid(), &entry, text.data(), text.size(), &found);
  return found == nullptr ? "/" : found->pw_dir;
}

// With ~, $NAME and ${NAME} expanded, since no shell has done so in a Dockerfile or a .env file.
fs::path PathOr(std::initializer_list<const char*> names, const fs::path& otherwise) {
  std::string path = Variable(FirstSet(names));
  if (path.empty()) return otherwise;
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, Home());
  static const LazyRE2 kReference = {R"((\$(\w+)|\$\{(\w+)\}))"};
  std::vector<std::pair<std::string, std::string>> values;
  std::string whole, bare, braced;
  for (std::string_view rest = path;
       RE2::FindAndConsume(&rest, *kReference, &whole, &bare, &braced);) {
    if (const char* value = std::getenv((bare + braced).c_str())) values.emplace_back(whole, value);
  }
  return absl::StrReplaceAll(path, values);
}

// libcurl's own default lies in the build environment, which an installed binary does not have.
std::string SystemAuthorities() {
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(file, R_OK) == 0) return file;
  }
  return "";
}

}  // namespace

Settings Settings::FromEnvironment() {
  const fs::path home =
      PathOr({"HF_HOME"}, PathOr({"XDG_CACHE_HOME"}, fs::path(Home()) / ".cache") / "huggingface");
  const std::string offline = FirstSet({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  Settings settings{
      .endpoint = std::string(absl::StripAsciiWhitespace(Variable("HF_ENDPOINT"))),
      .cache = PathOr({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .token_file = PathOr({"HF_TOKEN_PATH"}, home / "token"),
      .token_variable = FirstSet({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
      .offline_variable = IsOn(offline) ? offline : "",
      .sends_token = !IsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
      .links = !IsOn("HF_HUB_DISABLE_SYMLINKS"),
      .head_seconds = TimeoutSeconds("HF_HUB_ETAG_TIMEOUT"),
      .get_seconds = TimeoutSeconds("HF_HUB_DOWNLOAD_TIMEOUT"),
      .ca_file = Variable(FirstSet({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})),
      .ca_folder = Variable("SSL_CERT_DIR")};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  if (settings.ca_file.empty()) settings.ca_file = SystemAuthorities();
  return settings;
}

absl::StatusOr<std::string> Settings::Token() const {
  if (!sends_token) return "";
  std::string token = token_variable.empty() ? DecodeText(ReadFile(token_file).value_or(""))
                                             : Variable(token_variable);
  absl::StripAsciiWhitespace(&token);
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return BadInput("the token in ", TokenSource(),
                  " has a space, or a character that is not visible ASCII");
}

std::string Settings::TokenSource() const {
  return token_variable.empty() ? Quote(token_file.string()) : token_variable;
}

std::string Settings::Host() const {
  static const LazyRE2 kUser = {R"(^(\w+://)?.*@)"};
  std::string shown = endpoint;
  RE2::Replace(&shown, *kUser, R"(\1)");
  return Printable(shown);
}

void AnchorPaths() {
  const Settings settings = Settings::FromEnvironment();
  std::error_code error;
  setenv("HF_HUB_CACHE", fs::absolute(settings.cache, error).c_str(), /*replace=*/1);
  setenv("HF_TOKEN_PATH", fs::absolute(settings.token_file, error).c_str(), /*replace=*/1);
}

}  // namespace shardwright::hub
