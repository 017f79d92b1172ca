#include "formats/csv.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

std::optional<CsvHeader> FindCsvHeader(std::string_view text, std::string_view column) {
  return FindCsvHeader(
      text, [key = Keyword(column)](std::string_view cell) { return Keyword(cell) == key; });
}

std::optional<CsvHeader> FindCsvHeader(std::string_view text,
                                       const std::function<bool(std::string_view)>& is_column) {
  constexpr std::string_view kNamesSeparator = "sep=";
  std::optional<CsvHeader> header;
  std::optional<char> named;
  size_t most_cells = 0;
  int titles = 0;
  for (size_t offset = 0, line = 1; offset < text.size(); ++line) {
    const size_t start = offset;
    const size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    offset = end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
    const std::string plain = absl::StrReplaceAll(text.substr(start, end - start), {{"\"", ""}});
    if (plain.starts_with('#')) continue;
    if (absl::StartsWithIgnoreCase(plain, kNamesSeparator) &&
        plain.size() > kNamesSeparator.size()) {
      named = plain[kNamesSeparator.size()];
      continue;
    }
    const char separator = named.value_or(std::ranges::max(
        {',', ';', '\t'}, {}, [&](char c) { return std::ranges::count(plain, c); }));
    const std::vector<std::string_view> cells =
        absl::StrSplit(plain, separator, absl::SkipWhitespace());
    if (cells.size() > most_cells && std::ranges::any_of(cells, is_column)) {
      most_cells = cells.size();
      header = {start, static_cast<int>(line), separator, titles};
    }
    if (!cells.empty()) ++titles;
  }
  return header;
}

absl::StatusOr<std::vector<CsvRow>> ParseCsv(std::string_view text, const CsvHeader& header) {
  text.remove_prefix(header.offset);
  int line = header.line;
  std::vector<CsvRow> rows = {{line, {""}}};
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    const std::string_view next = text.substr(i + 1, 1);
    if (c == '\r' && next == "\n") continue;
    const bool ends = c == '\n' || c == '\r';
    if (ends) ++line;
    std::string& cell = rows.back().cells.back();
    if (quoted) {
      quoted = c != '"' || next == "\"";
      if (quoted) cell += c;
      if (quoted && c == '"') ++i;
    } else if (c == '"' && absl::StripAsciiWhitespace(cell).empty()) {
      quoted = true;
    } else if (c == '#' && cell.empty() && rows.back().cells.size() == 1) {
      i = std::min(text.find_first_of("\r\n", i), text.size()) - 1;
    } else if (ends) {
      rows.push_back({line, {""}});
    } else if (c == header.separator) {
      rows.back().cells.emplace_back();
    } else {
      cell += c;
    }
  }
  if (quoted) return BadInput("line ", rows.back().line, ": a quotation mark is never closed");
  for (CsvRow& row : rows) {
    for (std::string& cell : row.cells) absl::StripAsciiWhitespace(&cell);
  }
  std::erase_if(
      rows, [](const CsvRow& row) { return std::ranges::all_of(row.cells, &std::string::empty); });
  return rows;
}

}  // namespace shardwright
