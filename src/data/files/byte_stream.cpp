#include "data/files/byte_stream.h"

#include <algorithm>

#include <zlib.h>
#include <zstd.h>

namespace tonic {

class ByteStream::Decoder {
 public:
  virtual ~Decoder() = default;

  // Advances both past what it used. Returns what is wrong with the input, or null.
  virtual const char* step(std::string_view& input, std::span<char>& room) = 0;

  bool is_between_frames = true;
};

namespace {

constexpr int64_t kReadBytes = 256 << 10;
constexpr int64_t kDecodeBytes = 1 << 20;

class GzipDecoder final : public ByteStream::Decoder {
 public:
  GzipDecoder() {
    constexpr int kGzipHeader = 16;
    require(inflateInit2(&stream_, MAX_WBITS + kGzipHeader) == Z_OK, "zlib did not start");
  }
  ~GzipDecoder() override { inflateEnd(&stream_); }

  const char* step(std::string_view& input, std::span<char>& room) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(room.data());
    stream_.avail_out = room.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream_.avail_in);
    room = room.last(stream_.avail_out);
    is_between_frames = status == Z_STREAM_END;
    if (is_between_frames) inflateReset(&stream_);
    if (is_between_frames || status == Z_OK || status == Z_BUF_ERROR) return nullptr;
    return stream_.msg != nullptr ? stream_.msg : zError(status);
  }

 private:
  z_stream stream_{};
};

class ZstdDecoder final : public ByteStream::Decoder {
 public:
  // Corpora are often packed with --long=31, which the library refuses by default.
  ZstdDecoder() { ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31); }

  const char* step(std::string_view& input, std::span<char>& room) override {
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{room.data(), room.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    input.remove_prefix(in.pos);
    room = room.subspan(out.pos);
    is_between_frames = status == 0;
    return ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : nullptr;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

ByteStream::ByteStream(StoredBytes& stored, int64_t begin, int64_t end)
    : stored_(stored), begin_(begin), at_(begin), end_(end) {
  if (stored.file().compression == Compression::gzip) decoder_ = std::make_unique<GzipDecoder>();
  if (stored.file().compression == Compression::zstd) decoder_ = std::make_unique<ZstdDecoder>();
}

ByteStream::~ByteStream() = default;

bool ByteStream::append_to(std::string& text) {
  const size_t before = text.size();
  text.resize(before + (decoder_ ? std::min(kDecodeBytes, 16 * end_) : std::min(kReadBytes, end_ - at_)));
  const std::span<char> room = std::span(text).subspan(before);
  if (decoder_) {
    text.resize(before + decode(room));
    if (text.size() == before && !damage_.empty()) throw BadData(damage_);
  } else {
    stored_.read(at_, room);
    at_ += std::ssize(room);
  }
  produced_ += static_cast<int64_t>(text.size() - before);
  return text.size() > before;
}

size_t ByteStream::decode(std::span<char> room) {
  const size_t capacity = room.size();
  while (!room.empty() && damage_.empty()) {
    if (undecoded_.empty()) {
      undecoded_ = input_ = stored_.read(at_, kReadBytes);
      at_ += std::ssize(input_);
    }
    const bool is_exhausted = undecoded_.empty();
    if (is_exhausted && decoder_->is_between_frames) break;

    const size_t room_before = room.size();
    if (const char* fault = decoder_->step(undecoded_, room)) {
      damage_ = fmt::format("the file cannot be decompressed: {}", fault);
    } else if (is_exhausted && room.size() == room_before && !decoder_->is_between_frames) {
      damage_ = "the compressed file is cut short";
    }
  }
  return capacity - room.size();
}

double ByteStream::stored_ratio() const {
  return static_cast<double>(at_ - begin_ - std::ssize(undecoded_)) / std::max<int64_t>(produced_, 1);
}

}  // namespace tonic
