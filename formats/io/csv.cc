#include "formats/io/csv.h"

#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/strings/substitute.h"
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

// A regular expression reads a cell. Of the CSV libraries, Boost.Tokenizer drops the doubled
// quotation marks that spreadsheets write, and Arrow is far larger than this program.
absl::StatusOr<std::vector<CsvRow>> ParseCsv(std::string_view text, const CsvHeader& header) {
  // Its groups are the opening mark, what is quoted, the closing mark, and what is not quoted.
  const RE2 cell(absl::Substitute(R"re((?:[^\S$0]*(")((?:[^"]|"")*)("?))?([^$0]*))re",
                                  RE2::QuoteMeta({&header.separator, 1}) + R"(\n)"),
                 RE2::Latin1);
  const std::string lines =
      absl::StrReplaceAll(text.substr(header.offset), {{"\r\n", "\n"}, {"\r", "\n"}}) + "\n";
  text = lines;
  std::vector<CsvRow> rows;
  for (int line = header.line; !text.empty(); ++line) {
    if (text.starts_with('#')) text.remove_prefix(text.find('\n'));
    CsvRow& row = rows.emplace_back(line);
    do {
      std::string_view opening, quoted, closing, plain;
      RE2::Consume(&text, cell, &opening, &quoted, &closing, &plain);
      if (opening != closing) {
        return BadInput("line ", row.line, ": a quotation mark is never closed");
      }
      line += static_cast<int>(std::ranges::count(quoted, '\n'));
      row.cells.push_back(absl::StrCat(absl::StrReplaceAll(quoted, {{"\"\"", "\""}}), plain));
      absl::StripAsciiWhitespace(&row.cells.back());
    } while (absl::ConsumePrefix(&text, {&header.separator, 1}));
    text.remove_prefix(1);
  }
  std::erase_if(
      rows, [](const CsvRow& row) { return std::ranges::all_of(row.cells, &std::string::empty); });
  return rows;
}

}  // namespace shardwright
