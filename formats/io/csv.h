// Tables as spreadsheets save them (RFC 4180), with commas, semicolons or tabs.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardwright {

struct CsvRow {
  int line;  // On which it starts, from 1.
  std::vector<std::string> cells;
};

struct CsvHeader {
  size_t offset;
  int line;
  char separator;
  int titles;  // The lines of other text above it.
};

// Of the lines that have a cell `column`, as a keyword, the first with most cells. A line such as
// "sep=|" above it names the separator.
std::optional<CsvHeader> FindCsvHeader(std::string_view text, std::string_view column);
// The same, for a column that has several spellings.
std::optional<CsvHeader> FindCsvHeader(std::string_view text,
                                       const std::function<bool(std::string_view)>& is_column);

// From the header on. `text` is UTF-8. Cells lose the spaces around them; rows with no text, and
// lines that start with '#', are left out.
absl::StatusOr<std::vector<CsvRow>> ParseCsv(std::string_view text, const CsvHeader& header);

}  // namespace shardwright
