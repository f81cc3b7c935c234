// CSV and TSV, as spreadsheets, pandas and `datasets` write them. Neither the separator nor the header's row
// is known at first: each separator is tried on the first rows, and each of those rows as the header.

#include <algorithm>
#include <tuple>
#include <vector>

#include "data/formats/text_splitter.h"

namespace tonic {
namespace {

using Cells = std::vector<std::string>;

std::string trimmed(const std::string& cell) {
  const size_t first = std::min(cell.find_first_not_of(" \t\n"), cell.size());
  return cell.substr(first, cell.find_last_not_of(" \t\n") + 1 - first);
}

bool is_filled(const std::string& cell) { return cell.find_first_not_of(" \t\n") != std::string::npos; }

// Without the empty cells at its end, with which a spreadsheet pads every row to the widest.
size_t filled_width(const Cells& row) {
  return row.rend() - std::find_if(row.rbegin(), row.rend(), is_filled);
}

// How much the first of these rows looks like the header of the others. Greater is better.
std::tuple<int64_t, bool, bool> header_score(std::span<const Cells> rows, const FieldNames& names) {
  const Cells& header = rows.front();
  const int64_t named = std::ranges::count_if(header, is_filled);
  const int64_t known =
      std::ranges::count_if(header, [&](const std::string& cell) { return names.knows(trimmed(cell)); });
  const int64_t fitting = std::ranges::count_if(rows, [&](const Cells& row) {
    return row.size() >= filled_width(header) && filled_width(row) <= header.size();
  });
  const bool fits = 5 * fitting >= 4 * std::ssize(rows);
  // One known name among others may be a value that happens to be one.
  const bool is_known = known >= 2 || (known == 1 && named == 1 && fits);
  return {is_known ? known : 0, fits && named >= 2, fits};
}

class TableSplitter final : public TextSplitter {
 public:
  TableSplitter(StoredBytes& stored, const FieldNames& names)
      : TextSplitter(stored), is_tsv_(extension_of(stored.file().name) == ".tsv") {
    constexpr size_t kMostTitleRows = 20;
    std::tuple<std::tuple<int64_t, bool, bool>, int64_t> best{{-1, false, false}, 0};
    char best_separator = ',';
    for (const char separator : std::string_view(is_tsv_ ? "\t,;|" : ",;\t|")) {
      separator_ = separator;
      const std::vector<Cells> rows = first_rows();
      for (size_t row = 0; row < std::min(rows.size(), kMostTitleRows); ++row) {
        // The last row fits the none that follow it.
        if (row > 0 && row + 1 == rows.size()) break;
        const decltype(best) score = {header_score(std::span(rows).subspan(row), names),
                                      -static_cast<int64_t>(row)};
        if (score <= best) continue;
        best = score;
        best_separator = separator;
        header_ = rows[row];
      }
    }
    separator_ = best_separator;
    title_rows_ = -std::get<1>(best);
    const auto is_spaced = [](const std::string& cell) { return cell.starts_with(' '); };
    skips_spaces_ = header_.size() > 1 && std::all_of(header_.begin() + 1, header_.end(), is_spaced);
  }

  void start(int64_t part) override {
    TextSplitter::start(part);
    rows_read_ = 0;
  }

  std::optional<std::string_view> next() override {
    while (read_row()) {
      if (++rows_read_ == title_rows_ + 1) adopt_header();
      // Files that were joined repeat their header.
      if (rows_read_ > title_rows_ && cells_ != header_) return as_json();
    }
    return std::nullopt;
  }

 private:
  std::vector<Cells> first_rows() {
    constexpr size_t kSampledRows = 64;
    constexpr double kSampledBytes = 1 << 20;
    std::vector<Cells> rows;
    try {
      for (start(0); rows.size() < kSampledRows && (rows.size() < 4 || stored_bytes_read() < kSampledBytes) &&
                     read_row();)
        rows.push_back(cells_);
    } catch (const BadData&) {
      return rows;  // If this is the right separator, the damage is met again in its turn.
    }
    return rows;
  }

  void adopt_header() {
    header_ = cells_;
    keys_.clear();
    for (const std::string& cell : header_) {
      if (find_non_text(cell) != kNowhere) throw BadData(std::string(kNotUtf8));
      std::string key;
      append_json_string(trimmed(cell), key);
      if (is_filled(cell) && std::ranges::count(keys_, lower_case(key), lower_case) > 0)
        throw BadData(fmt::format("the header has two columns named {}", key));
      keys_.push_back(std::move(key));
    }
  }

  std::string_view as_json() {
    if (filled_width(cells_) > keys_.size()) {
      throw BadItem(fmt::format(
          "the row has {} cells, but the header has {}; a cell that holds {:?} needs quotes around it",
          filled_width(cells_), keys_.size(), separator_));
    }
    json_ = '{';
    for (size_t column = 0; column < std::min(cells_.size(), keys_.size()); ++column) {
      if (!is_filled(header_[column]) && cells_[column].empty()) continue;
      json_.append(json_.size() > 1 ? "," : "").append(keys_[column]) += ':';
      append_json_string(cells_[column], json_);
    }
    return json_ += '}';
  }

  // The next row that is not empty.
  bool read_row() {
    while (find_item({}, "\n")) {
      cells_.clear();
      size_t at = 0;
      for (bool goes_on = true; goes_on;) {
        while (skips_spaces_ && has(at) && rest()[at] == ' ') ++at;
        at = read_cell(at, cells_.emplace_back());
        if (!has(at)) break;
        goes_on = rest()[at++] != '\n';
      }
      take(at);
      if (std::ranges::any_of(cells_, is_filled)) return true;
    }
    return false;
  }

  bool ends_cell(size_t at) { return !has(at) || rest()[at] == separator_ || rest()[at] == '\n'; }

  // Returns where the cell ends. One that only starts with a quotation is taken as it stands, as programs
  // that never quote write it.
  size_t read_cell(size_t begin, std::string& cell) {
    for (size_t at = begin; has(at) && rest()[at] == '"';) {
      const size_t quote = find_first_of("\"", at + 1);
      if (!has(quote) && !is_tsv_) throw BadData("a quote is never closed, so the file may be cut short");
      if (!has(quote)) break;
      cell.append(at > begin ? "\"" : "").append(rest().substr(at + 1, quote - at - 1));
      at = quote + 1;
      size_t end = at;
      while (has(end) && rest()[end] == ' ') ++end;
      if (ends_cell(end)) return end;
    }
    size_t end = begin;
    while (!ends_cell(end)) ++end;
    cell = rest().substr(begin, end - begin);
    return end;
  }

  bool is_tsv_;
  char separator_ = ',';
  bool skips_spaces_ = false;  // After each separator.
  int64_t title_rows_ = 0;
  Cells header_;
  std::vector<std::string> keys_;  // The header's names, as JSON.

  int64_t rows_read_ = 0;
  Cells cells_;
  std::string json_;
};

}  // namespace

std::unique_ptr<Splitter> split_table(StoredBytes& stored, const FieldNames& names) {
  return std::make_unique<TableSplitter>(stored, names);
}

}  // namespace tonic
