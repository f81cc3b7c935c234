#include "train/report/tensorboard.h"

#include <array>
#include <bit>
#include <chrono>

#include <fmt/core.h>

#include "checkpoint/staged_folder.h"

namespace tonic {
namespace {

// Field numbers and values from TensorFlow's event.proto, summary.proto and tensor.proto.
enum EventField : uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField : uint8_t { kTag = 1, kSimpleValue = 2, kTensor = 8, kMetadata = 9 };
enum TensorField : uint8_t { kDataType = 1, kStringValue = 8 };
constexpr int kSummaryValue = 1;
constexpr int kPluginData = 1;
constexpr int kPluginName = 1;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;
constexpr int kStringType = 7;

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

// Protocol buffers' encoding: a field is its number and wire type, then its value.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}
std::string integer_field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string float_field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }
std::string bytes_field(int number, std::string_view bytes) {
  return (varint(number << 3 | 2) + varint(bytes.size())).append(bytes);
}

// CRC-32C, rotated and offset as the record format has it.
std::string checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return bytes_of(std::rotr(~crc, 15) + 0xa282ead8U);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads a folder's files in the order of their names.
Path new_file(const Path& folder) {
  create_folder(folder);
  return folder / fmt::format("events.out.tfevents.{:.6f}", now());
}

}  // namespace

TensorBoardLog::TensorBoardLog(const Path& folder, int64_t first_step) : file_(new_file(folder)) {
  write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  write_event(first_step, bytes_field(kSessionLog, integer_field(kSessionStatus, kSessionStart)));
}

void TensorBoardLog::add_scalar(std::string_view tag, double value) {
  summary_ += bytes_field(kSummaryValue,
                          bytes_field(kTag, tag) + float_field(kSimpleValue, static_cast<float>(value)));
}

void TensorBoardLog::add_text(std::string_view tag, std::string_view text) {
  // TensorBoard takes text for Markdown, and shows indented lines as they are.
  std::string indented = "    ";
  for (const char c : text) indented += c == '\n' || c == '\r' ? "\n    " : std::string(1, c);
  const std::string tensor = integer_field(kDataType, kStringType) + bytes_field(kStringValue, indented);
  const std::string metadata = bytes_field(kPluginData, bytes_field(kPluginName, "text"));
  summary_ += bytes_field(kSummaryValue, bytes_field(kTag, tag) + bytes_field(kTensor, tensor) +
                                             bytes_field(kMetadata, metadata));
}

void TensorBoardLog::commit(int64_t step) {
  write_event(step, bytes_field(kSummary, summary_));
  summary_.clear();
}

void TensorBoardLog::write_event(int64_t step, const std::string& body) {
  const std::string event = double_field(kWallTime, now()) + integer_field(kStep, step) + body;
  const std::string length = bytes_of<uint64_t>(event.size());
  const std::string record = length + checksum(length) + event + checksum(event);
  file_.write(record.data(), std::ssize(record));
}

}  // namespace tonic
