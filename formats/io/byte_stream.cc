#include "formats/io/byte_stream.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <boost/endian/conversion.hpp>
#include <boost/locale/utf.hpp>
#include <cerrno>
#include <cstdio>
#include <iterator>
#include <memory>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "formats/io/temporary_file.h"

namespace shardwright {
namespace {

using Block = absl::StatusOr<std::string_view>;

constexpr size_t kBlockBytes = 1 << 18;
constexpr std::string_view kGzipMagic = "\x1F\x8B";
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr std::string_view kBigEndianMark = "\xFE\xFF", kLittleEndianMark = "\xFF\xFE";

absl::Status CannotRead() {
  return BadInput("cannot read: ", std::generic_category().message(errno));
}

// zlib's gzread() takes only a file, so the compressed bytes go to one in memory.
absl::StatusOr<gzFile> OpenGzip(std::string_view first, ByteStream& rest) {
  const int file = memfd_create("gzip", MFD_CLOEXEC);
  if (file < 0) return CannotRead();
  absl::Cleanup closer = [file] { close(file); };
  const auto write = [file](std::string_view block) {
    return At("a copy of the gzip stream", WriteAll(file, block));
  };
  SW_RETURN_IF_ERROR(write(first));
  SW_RETURN_IF_ERROR(ForEachBlock(rest, write));
  gzFile gzip = lseek(file, 0, SEEK_SET) == 0 ? gzdopen(file, "rb") : nullptr;
  if (gzip == nullptr) return CannotRead();
  std::move(closer).Cancel();
  return gzip;
}

Block ReadGzip(gzFile gzip, std::string& buffer) {
  buffer.resize(kBlockBytes);
  const int count = gzread(gzip, buffer.data(), buffer.size());
  int code = Z_OK;
  const std::string_view cause = gzerror(gzip, &code);  // It starts with the file's name.
  if (code == Z_OK) return std::string_view(buffer).substr(0, count);
  if (code == Z_BUF_ERROR) return BadInput("the gzip stream is cut off; fetch the file again");
  return BadInput("the gzip stream is damaged: ", cause.substr(cause.find(' ') + 1));
}

// Takes whole characters from the front of `bytes`. Half of one stays.
std::string TakeUtf16(std::string& bytes, bool big_endian) {
  namespace utf = boost::locale::utf;
  std::u16string units(bytes.size() / 2, 0);
  for (size_t i = 0; i < units.size(); ++i) {
    const auto* unit = reinterpret_cast<const unsigned char*>(&bytes[2 * i]);
    units[i] =
        big_endian ? boost::endian::load_big_u16(unit) : boost::endian::load_little_u16(unit);
  }
  if (!units.empty() && utf::utf_traits<char16_t>::is_first_surrogate(units.back())) {
    units.pop_back();
  }
  bytes.erase(0, 2 * units.size());
  // utf_to_utf() would drop a damaged character, and so join the digits on either side of it.
  std::string text;
  for (auto at = units.begin(); at != units.end();) {
    const char32_t code = utf::utf_traits<char16_t>::decode(at, units.end());
    utf::utf_traits<char>::encode(utf::is_valid_codepoint(code) ? code : U'\uFFFD',
                                  std::back_inserter(text));
  }
  return text;
}

}  // namespace

absl::StatusOr<ByteStream> OpenFile(const std::string& path, int64_t max_bytes) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file == nullptr) return CannotRead();
  const absl::Status too_large =
      BadInput("the file is over the limit of ", max_bytes >> 30, " GiB");
  if (struct stat info = {}; fstat(fileno(file.get()), &info) == 0 && info.st_size > max_bytes) {
    return too_large;
  }
  return [file = std::move(file), buffer = std::string(kBlockBytes, 0), left = max_bytes,
          too_large]() mutable -> Block {
    const size_t count = std::fread(buffer.data(), 1, buffer.size(), file.get());
    if (std::ferror(file.get()) != 0) return CannotRead();
    left -= static_cast<int64_t>(count);
    if (left < 0) return too_large;
    return std::string_view(buffer).substr(0, count);
  };
}

ByteStream StreamOf(std::string_view bytes) {
  return [bytes]() mutable -> Block {
    const std::string_view block = bytes.substr(0, kBlockBytes);
    bytes.remove_prefix(block.size());
    return block;
  };
}

absl::Status ForEachBlock(ByteStream& stream,
                          absl::FunctionRef<absl::Status(std::string_view)> use) {
  while (true) {
    SW_ASSIGN_OR_RETURN(const std::string_view block, stream());
    if (block.empty()) return absl::OkStatus();
    SW_RETURN_IF_ERROR(use(block));
  }
}

ByteStream Gunzipped(ByteStream stream) {
  return [stream = std::move(stream), started = false, buffer = std::string(),
          gzip = std::unique_ptr<gzFile_s, int (*)(gzFile)>(nullptr, gzclose)]() mutable -> Block {
    if (gzip == nullptr) {
      SW_ASSIGN_OR_RETURN(const std::string_view block, stream());
      if (std::exchange(started, true) || !block.starts_with(kGzipMagic)) return block;
      SW_ASSIGN_OR_RETURN(gzFile opened, OpenGzip(block, stream));
      gzip.reset(opened);
    }
    return ReadGzip(gzip.get(), buffer);
  };
}

// Boost.Locale converts text, but does not read the mark that names its encoding.
ByteStream AsUtf8(ByteStream stream) {
  return [stream = std::move(stream), started = false, big = false, little = false,
          pending = std::string(), text = std::string()]() mutable -> Block {
    while (true) {
      SW_ASSIGN_OR_RETURN(std::string_view block, stream());
      if (block.empty()) return std::exchange(pending, "").empty() ? "" : "\uFFFD";
      if (!std::exchange(started, true) && !absl::ConsumePrefix(&block, kUtf8Mark)) {
        big = absl::ConsumePrefix(&block, kBigEndianMark);
        little = !big && absl::ConsumePrefix(&block, kLittleEndianMark);
      }
      if (big || little) block = text = TakeUtf16(pending += block, big);
      if (!block.empty()) return block;
    }
  };
}

// Protobuf's GzipOutputStream has no memory level, and would change the bytes of every plan.
absl::StatusOr<std::string> Gzip(ByteStream stream) {
  z_stream state = {};
  if (deflateInit2(&state, Z_BEST_SPEED, Z_DEFLATED, 16 + MAX_WBITS, MAX_MEM_LEVEL,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return absl::InternalError("no zlib");
  }
  const absl::Cleanup end = [&] { deflateEnd(&state); };
  std::string whole;
  std::string buffer(kBlockBytes, 0);
  SW_ASSIGN_OR_RETURN(std::string_view block, stream());
  for (const bool already = block.starts_with(kGzipMagic);;) {
    state.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(block.data()));
    state.avail_in = block.size();
    if (already) whole += block;
    for (state.avail_out = 0; !already && state.avail_out == 0;) {
      state.next_out = reinterpret_cast<Bytef*>(buffer.data());
      state.avail_out = buffer.size();
      deflate(&state, block.empty() ? Z_FINISH : Z_NO_FLUSH);
      whole.append(buffer, 0, buffer.size() - state.avail_out);
    }
    if (block.empty()) return whole;
    SW_ASSIGN_OR_RETURN(block, stream());
  }
}

}  // namespace shardwright
