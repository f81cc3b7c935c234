#include "core/checksum.h"

#include <cerrno>
#include <cstdio>
#include <new>
#include <system_error>

#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // Takes the widest vectors that the processor has.
#else
#include <xxhash.h>
#endif

#include "core/error.h"

namespace tonic {
namespace {

std::string as_hex(XXH64_hash_t value) { return fmt::format("{:016x}", value); }

}  // namespace

Checksum::Checksum() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (state_ == nullptr) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::string_view bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }

std::string Checksum::hex() const { return as_hex(XXH3_64bits_digest(state_.get())); }

std::string checksum_of(std::string_view bytes) { return as_hex(XXH3_64bits(bytes.data(), bytes.size())); }

std::string checksum_of_file(const Path& path) {
  constexpr size_t kPieceBytes = 256 << 10;  // It stays in a core's cache between the copy and the hash.
  std::string piece(kPieceBytes, '\0');
  Checksum checksum;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  const auto is_readable = [&] { return file != nullptr && std::ferror(file.get()) == 0; };
  while (is_readable() && std::feof(file.get()) == 0)
    checksum.add({piece.data(), std::fread(piece.data(), 1, piece.size(), file.get())});
  const int cause = errno;
  require(is_readable(), "cannot read {}: {}", path.string(), std::generic_category().message(cause));
  return checksum.hex();
}

}  // namespace tonic
