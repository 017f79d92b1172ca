#include "service/api/credentials.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/io/file.h"

namespace shardwright {
namespace {

std::string Place(std::string_view flag, const std::string& path) {
  return absl::StrCat(flag, " ", Quote(path));
}

absl::StatusOr<std::string> ReadText(std::string_view flag, const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string bytes, At(Place(flag, path), ReadFile(path)));
  return DecodeText(bytes);
}

// Null if there is none. It never asks for a password.
template <typename T>
std::shared_ptr<T> FromPem(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                           void (*release)(T*)) {
  BIO* input = BIO_new_mem_buf(text.data(), static_cast<int>(text.size()));
  T* object = read(input, nullptr, [](char*, int, int, void*) { return -1; }, nullptr);
  BIO_free(input);
  ERR_clear_error();
  return {object, release};
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::string& path) {
  SW_ASSIGN_OR_RETURN(const std::string text, ReadText("--token-file", path));
  std::vector<std::string> tokens;
  for (std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    line = absl::StripAsciiWhitespace(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
    if (line.empty() || line[0] == '#') continue;
    if (!std::ranges::all_of(line, absl::ascii_isgraph)) {
      return BadInput(Place("--token-file", path), ": token ", tokens.size() + 1,
                      " has a space, or a character that is not visible ASCII");
    }
    tokens.emplace_back(line);
  }
  if (tokens.empty()) {
    return BadInput(Place("--token-file", path), " has no token; give one a line");
  }
  return tokens;
}

absl::StatusOr<std::string> ReadCertificates(std::string_view flag, const std::string& path) {
  SW_ASSIGN_OR_RETURN(std::string text, ReadText(flag, path));
  if (FromPem(text, PEM_read_bio_X509, X509_free)) return text;
  return BadInput(Place(flag, path), " holds no certificate in the PEM format");
}

absl::StatusOr<KeyCertPair> ReadKeyCertPair(const std::string& certificate_path,
                                            const std::string& key_path) {
  KeyCertPair pair;
  SW_ASSIGN_OR_RETURN(pair.certificates, ReadCertificates("--tls-cert", certificate_path));
  SW_ASSIGN_OR_RETURN(pair.key, ReadText("--tls-key", key_path));
  const auto key = FromPem(pair.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) {
    return BadInput(Place("--tls-key", key_path),
                    " holds no private key in the PEM format, or it has a password");
  }
  const auto certificate = FromPem(pair.certificates, PEM_read_bio_X509, X509_free);
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return pair;
  ERR_clear_error();
  return BadInput(Place("--tls-key", key_path), " is not the key of ", Quote(certificate_path));
}

}  // namespace shardwright
