#include "data/reader.h"

#include <algorithm>
#include <limits>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kBlank = " \t\r\n";
constexpr std::string_view kSeparator = "<|endoftext|>";

// A mapped file whose errors can name a line.
class LinedFile {
 public:
  explicit LinedFile(const Path& path) : path_(path), file_(path) {}

  std::string_view bytes() const { return file_.bytes(); }

  [[noreturn]] void fail_at(const char* place, std::string_view cause) const {
    fail("{}, line {}: {}", path_.string(), 1 + std::count(bytes().data(), place, '\n'), cause);
  }

  // Calls visit(part) for each part of `text` between separators that is not blank.
  template <class Visit>
  void for_each_part(std::string_view text, std::string_view separator, const Visit& visit) const {
    while (!text.empty()) {
      const std::string_view part = text.substr(0, text.find(separator));
      text.remove_prefix(std::min(text.size(), part.size() + separator.size()));
      if (const size_t at = std::min(part.find('\0'), find_invalid_utf8(part)); at != kNowhere) {
        fail_at(&part[at], "this is not UTF-8 text; convert the file if it is text in another encoding");
      }
      try {
        if (part.find_first_not_of(kBlank) != kNowhere) visit(part);
      } catch (const Error& error) {
        fail_at(part.data(), error.what());
      }
    }
  }

 private:
  Path path_;
  MappedFile file_;
};

std::string_view skip_blank_lines(std::string_view text) {
  const size_t first = text.find_first_not_of(kBlank);
  if (first == kNowhere) return text.substr(text.size());
  const size_t line_end = text.find_last_of("\r\n", first);
  return line_end == kNowhere ? text : text.substr(line_end + 1);
}

// With "\n" for every line end, and no blank lines before or blanks after.
std::string tidy(std::string_view text) {
  text = skip_blank_lines(text.substr(0, text.find_last_not_of(kBlank) + 1));
  std::string tidied;
  for (size_t at = 0; (at = text.find('\r')) != kNowhere;) {
    tidied.append(text.substr(0, at)).push_back('\n');
    text.remove_prefix(at + (text.substr(at).starts_with("\r\n") ? 2 : 1));
  }
  return tidied.append(text);
}

// The length of the first chunk of `text`. Carriage returns do not count, so line ends do not move the cuts.
size_t chunk_length(std::string_view text, DataFormat format) {
  size_t length = 0;
  for (size_t counted = 0; counted < kChunkBytes; ++length) {
    if (length == text.size()) return length;
    counted += text[length] == '\r' ? 0 : 1;
  }
  if (format == DataFormat::jsonl) return std::min(text.find('\n', length), text.size());
  for (const std::string_view place : std::initializer_list<std::string_view>{kSeparator, "\n", " "}) {
    const size_t at = text.substr(length, kChunkBytes).find(place);
    if (at != kNowhere) return length + at;
  }
  while (length < text.size() && is_continuation_byte(text[length])) ++length;
  return length;
}

Json parse_record(std::string_view line) {
  require(line[line.find_first_not_of(kBlank)] == '{', "expected one JSON object on each line");
  try {
    return parse_json(line, "the record");
  } catch (const Error& error) {
    // The parser saw one line, so only its column means anything.
    constexpr std::string_view kFirstLine = "line 1, ";
    std::string cause = error.what();
    if (const size_t at = cause.find(kFirstLine); at != kNowhere) cause.erase(at, kFirstLine.size());
    throw Error(cause);
  }
}

std::string choose_text_field(const Json& record) {
  if (record.contains("text") || record.contains("input_ids") || record.contains("messages")) return "text";
  std::vector<std::string> names;
  std::vector<std::string> strings;
  for (const auto& [name, value] : record.get_ref<const Json::object_t&>()) {
    names.push_back(Json(name).dump());
    if (value.is_string()) strings.push_back(name);
  }
  require(strings.size() == 1, R"(cannot tell which of the fields [{}] is the text; name it "text")",
          fmt::join(names, ", "));
  return strings[0];
}

std::vector<int32_t> read_ids(const Json& list) {
  require(list.is_array(), R"("input_ids" should be an array of token ids)");
  std::vector<int32_t> ids;
  for (const Json& id : list) {
    require(id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<int32_t>::max(),
            R"(item {} of "input_ids" is not a token id)", ids.size() + 1);
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

}  // namespace

std::vector<Chunk> cut_into_chunks(std::span<const DataFile> files) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::vector<Chunk> chunks;
  for (const DataFile& file : files) {
    const LinedFile lines(file.path);
    std::string_view rest = lines.bytes();
    rest = skip_blank_lines(rest.substr(rest.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
    require(!rest.empty() || !file.named, "{} is empty", file.path.string());

    std::string text_field;
    if (file.format == DataFormat::jsonl) {
      lines.for_each_part(rest.substr(0, rest.find('\n')), "\n",
                          [&](std::string_view line) { text_field = choose_text_field(parse_record(line)); });
    }
    while (!rest.empty()) {
      const size_t begin = lines.bytes().size() - rest.size();
      const size_t length = chunk_length(rest, file.format);
      chunks.push_back({file, text_field, begin, begin + length});
      rest.remove_prefix(length);
    }
  }
  return chunks;
}

void read_chunk(const Chunk& chunk, const std::function<void(std::string_view)>& on_text,
                const std::function<void(std::span<const int32_t>)>& on_ids) {
  const LinedFile lines(chunk.file.path);
  require(chunk.end <= lines.bytes().size(), "{} shrank while it was being read", chunk.file.path.string());
  const std::string_view text = lines.bytes().substr(chunk.begin, chunk.end - chunk.begin);
  if (chunk.file.format == DataFormat::text) {
    return lines.for_each_part(text, kSeparator, [&](std::string_view document) { on_text(tidy(document)); });
  }
  lines.for_each_part(text, "\n", [&](std::string_view line) {
    const Json record = parse_record(line);
    if (const auto list = record.find("input_ids"); list != record.end()) {
      const std::vector<int32_t> ids = read_ids(*list);
      if (!ids.empty()) on_ids(ids);
    } else if (const auto field = record.find(chunk.text_field);
               field != record.end() && field->is_string()) {
      const auto& document = field->get_ref<const std::string&>();
      if (document.find_first_not_of(kBlank) != kNowhere) on_text(document);
    } else {
      require(!record.contains("messages"),
              R"(chat "messages" are not supported; give "text" or "input_ids")");
      fail(R"(the record has neither a string "{}" nor "input_ids")", chunk.text_field);
    }
  });
}

}  // namespace tonic
