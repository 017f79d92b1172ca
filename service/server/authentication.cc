#include "service/server/authentication.h"

#include <glog/logging.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "formats/io/digest.h"
#include "service/api/credentials.h"

namespace shardwright {

namespace tls = grpc::experimental;

Authenticator::Authenticator(ServerOptions::Secrets files)
    : files_(std::move(files)), provider_(std::make_shared<tls::InMemoryCertificateProvider>()) {}

absl::Status Authenticator::Load() {
  SW_RETURN_IF_ERROR(LoadTokens());
  SW_RETURN_IF_ERROR(LoadKeyCertPair());
  return LoadAuthorities();
}

std::shared_ptr<grpc::ServerCredentials> Authenticator::Credentials() const {
  if (!files_.certificate) return grpc::InsecureServerCredentials();
  auto options = tls::TlsServerCredentialsOptions::Create(provider_);
  if (files_.client_authorities) {
    options->set_root_certificate_provider(provider_);
    options->set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(*options);
}

bool Authenticator::Admits(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (!files_.tokens) return true;
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return false;
  const std::string digest =
      Digest(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const std::scoped_lock lock(mutex_);
  return tokens_.contains(digest);
}

void Authenticator::Refresh() {
  const absl::Status tokens = LoadTokens();
  token_failures_ = tokens.ok() ? 0 : std::min(token_failures_, 2) + 1;
  if (token_failures_ == 2) {  // The first may have caught the file half written.
    LOG(ERROR) << tokens.message() << "; no token is admitted until that is mended";
    const std::scoped_lock lock(mutex_);
    tokens_.clear();
  }
  std::string failure;
  for (const absl::Status& status : {LoadKeyCertPair(), LoadAuthorities()}) {
    if (!status.ok()) absl::StrAppend(&failure, status.message(), "; ");
  }
  LOG_IF(ERROR, !failure.empty() && failure != last_failure_)
      << failure << "what was read before stays in force";
  last_failure_ = failure;
}

absl::Status Authenticator::LoadTokens() {
  if (!files_.tokens) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokens(*files_.tokens));
  absl::flat_hash_set<std::string> digests;
  for (const std::string& token : tokens) digests.insert(Digest(token));
  const std::scoped_lock lock(mutex_);
  LOG_IF(INFO, !tokens_.empty() && digests != tokens_) << "the tokens have changed";
  tokens_ = std::move(digests);
  return absl::OkStatus();
}

absl::Status Authenticator::LoadKeyCertPair() {
  if (!files_.certificate) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(const KeyCertPair pair, ReadKeyCertPair(*files_.certificate, *files_.key));
  if (pair.certificates == certificates_) return absl::OkStatus();
  SW_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(
      std::vector<tls::IdentityKeyOrSignerCertPair>{{pair.key, pair.certificates}}));
  LOG_IF(INFO, !certificates_.empty()) << "the certificate has changed";
  certificates_ = pair.certificates;
  return absl::OkStatus();
}

absl::Status Authenticator::LoadAuthorities() {
  if (!files_.client_authorities) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(const std::string authorities,
                      ReadCertificates("--tls-client-ca", *files_.client_authorities));
  if (authorities == authorities_) return absl::OkStatus();
  SW_RETURN_IF_ERROR(provider_->UpdateRoot(authorities));
  LOG_IF(INFO, !authorities_.empty()) << "the clients' authorities have changed";
  authorities_ = authorities;
  return absl::OkStatus();
}

}  // namespace shardwright
