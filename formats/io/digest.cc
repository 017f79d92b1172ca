#include "formats/io/digest.h"

#include <openssl/evp.h>

#include <array>
#include <memory>

#include "absl/strings/escaping.h"
#include "base/limits.h"
#include "base/status.h"

namespace shardwright {

std::string Digest(std::string_view bytes) { return DigestOf(StreamOf(bytes)).value(); }

absl::StatusOr<std::string> DigestOf(ByteStream stream) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  bool ok = state != nullptr && EVP_DigestInit_ex(state.get(), EVP_sha256(), nullptr) == 1;
  for (bool more = true; ok && more;) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, stream());
    more = !block.empty();
    ok = EVP_DigestUpdate(state.get(), block.data(), block.size()) == 1;
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest = {};
  unsigned size = 0;
  if (!ok || EVP_DigestFinal_ex(state.get(), digest.data(), &size) != 1) {
    return absl::InternalError("OpenSSL has no SHA-256");
  }
  return absl::BytesToHexString(std::string(digest.begin(), digest.begin() + size));
}

absl::StatusOr<std::string> ProgramDigest() {
  static const absl::StatusOr<std::string> digest = []() -> absl::StatusOr<std::string> {
    SW_ASSIGN_OR_RETURN(ByteStream stream, OpenFile(kThisProgram, kMaxFileBytes));
    return DigestOf(std::move(stream));
  }();
  return At(kThisProgram, digest);
}

}  // namespace shardwright
