#include "formats/import/jobs.h"

#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "formats/io/csv.h"
#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/proto/flags.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {
namespace {

using google::protobuf::Struct;
using JsonValue = google::protobuf::Value;

enum class Kind : uint8_t { kText, kNumber, kSwitch, kMany, kMesh, kList, kIgnored };

// Whose flag a key is. Those of the job are flags of both `plan` and `evaluate`.
enum class Owner : uint8_t { kJob, kSearch, kLaunch };

struct Key {
  std::string name;
  Kind kind;
  Owner owner = Owner::kJob;
  const FlagField* option = nullptr;
};

Kind KindOf(const FlagField& option) {
  if (option.is_switch) return Kind::kSwitch;
  if (option.repeatable) return Kind::kMany;
  if (option.flag.syntax() == v1::Flag::SYNTAX_MESH) return Kind::kMesh;
  if (option.flag.syntax() == v1::Flag::SYNTAX_LIST) return Kind::kList;
  const bool text = option.flag.syntax() == v1::Flag::SYNTAX_SIZE ||
                    option.field.type() == google::protobuf::FieldDescriptor::TYPE_STRING ||
                    option.field.enum_type() != nullptr;
  return text ? Kind::kText : Kind::kNumber;
}

// The flags that say what to search, evaluate or export. None names an output or a server.
std::vector<Key> JobKeys() {
  static const absl::NoDestructor kOptions(std::array{
      FlagFields(*v1::JobOptions::descriptor()), FlagFields(*v1::SearchOptions::descriptor()),
      FlagFields(*v1::LaunchOptions::descriptor())});
  std::vector<Key> keys = {{"name", Kind::kText},    {"model", Kind::kText},
                           {"cluster", Kind::kText}, {"layout", Kind::kList},
                           {"from", Kind::kText},    {"export", Kind::kText}};
  for (const Owner owner : {Owner::kJob, Owner::kSearch, Owner::kLaunch}) {
    for (const FlagField& each : (*kOptions)[static_cast<int>(owner)]) {
      keys.push_back({each.name, KindOf(each), owner, &each});
    }
  }
  keys.push_back({"note", Kind::kIgnored});
  return keys;
}

absl::StatusOr<Key> FindKey(std::string_view written) {
  static const absl::NoDestructor kKeys(JobKeys());
  static const auto* const kByKeyword = [] {
    auto* keys = new absl::flat_hash_map<std::string, Key>();
    for (const Key& key : *kKeys) {
      keys->emplace(Keyword(key.name), key);
      if (key.kind == Kind::kMany || key.kind == Kind::kIgnored) {
        keys->emplace(Keyword(key.name) + "s", key);
      }
    }
    return keys;
  }();
  if (const auto found = kByKeyword->find(Keyword(written)); found != kByKeyword->end()) {
    return found->second;
  }
  std::vector<std::string> names;
  names.reserve(kKeys->size());
  for (const Key& key : *kKeys) names.emplace_back(key.name);
  const std::string suggestion = Suggestion(written, names);
  return BadInput("unknown key ", Quote(written),
                  suggestion.empty() ? "; the keys are " + absl::StrJoin(names, ", ") : suggestion);
}

std::string Spell(double number) {
  if (number == std::floor(number) && std::abs(number) < 0x1p64) {
    return absl::StrFormat("%.0f", number);
  }
  std::array<char, 32> digits = {};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr};
}

// One spelling for 64, 64.0 and 6.4E+01, and for 0.5 and 0,5.
absl::StatusOr<std::string> Respell(const std::string& text) {
  if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) return absl::StrCat(whole);
  double number = 0;
  if (!absl::SimpleAtod(absl::StrReplaceAll(text, {{",", "."}}), &number)) return text;
  const size_t mark = text.find_first_of(",.");
  if (mark <= 3 && text.size() == mark + 4 && number >= 1 && absl::ascii_isdigit(text.back()) &&
      absl::ascii_isdigit(text[mark + 2]) && absl::ascii_isdigit(text[mark + 1]) &&
      (text[mark] == ',' || text.ends_with("000"))) {
    return BadInput(Quote(text), " could be ", text.substr(0, mark), text.substr(mark + 1), " or ",
                    Spell(number), "; write one of those");
  }
  return Spell(number);
}

// And for 4k and 4096, or $2.50 and 2.5. What cannot be read is left for its flag to refuse.
std::string WithoutSuffix(const FlagField& option, const std::string& text) {
  const v1::Flag::Syntax syntax = option.flag.syntax();
  if (syntax == v1::Flag::SYNTAX_DOLLARS) {
    const absl::StatusOr<double> dollars = ParseDollars("", text);
    return dollars.ok() ? Spell(*dollars) : text;
  }
  const bool in_tokens = syntax == v1::Flag::SYNTAX_TOKENS;
  if (!in_tokens && option.field.type() == google::protobuf::FieldDescriptor::TYPE_DOUBLE) {
    return text;
  }
  const absl::StatusOr<int64_t> count = in_tokens ? ParseTokens("", text) : ParseCount("", text);
  return count.ok() ? absl::StrCat(*count) : text;
}

absl::StatusOr<std::string> Scalar(const JsonValue& value) {
  if (value.has_number_value()) return Spell(value.number_value());
  if (!value.has_string_value()) return BadInput("needs text or a number");
  if (absl::StrContains(value.string_value(), '\0')) return BadInput("holds a zero byte");
  return std::string(absl::StripAsciiWhitespace(value.string_value()));
}

// Protobuf's own order varies from run to run.
std::map<std::string_view, const JsonValue*> Sorted(const Struct& object) {
  std::map<std::string_view, const JsonValue*> fields;
  for (const auto& [key, value] : object.fields()) fields.emplace(key, &value);
  return fields;
}

// Of a layout's key: a switch is 0 or 1, and a list's parts are joined by '+'.
absl::StatusOr<std::string> EntryValue(const JsonValue& value) {
  if (value.has_bool_value()) return value.bool_value() ? "1" : "0";
  if (!value.has_list_value()) return Scalar(value);
  std::vector<std::string> parts;
  for (const JsonValue& part : value.list_value().values()) {
    SW_ASSIGN_OR_RETURN(parts.emplace_back(), Scalar(part));
  }
  return parts.empty() ? "none" : absl::StrJoin(parts, "+");
}

// A list's items, an object's entries as KEY=VALUE, or the one value.
absl::StatusOr<std::vector<std::string>> Items(const JsonValue& value, Kind kind) {
  std::vector<std::string> items;
  for (const JsonValue& item : value.list_value().values()) {
    if (kind == Kind::kList && item.has_struct_value()) {
      SW_ASSIGN_OR_RETURN(const std::vector<std::string> entries, Items(item, kind));
      items.insert(items.end(), entries.begin(), entries.end());
      continue;
    }
    SW_ASSIGN_OR_RETURN(items.emplace_back(), Scalar(item));
  }
  for (const auto& [key, item] : Sorted(value.struct_value())) {
    if (absl::StrContains(key, '\0')) return BadInput("holds a zero byte");
    SW_ASSIGN_OR_RETURN(const std::string text,
                        At(Quote(key), (kind == Kind::kList ? EntryValue : Scalar)(*item)));
    items.push_back(absl::StrCat(key, "=", text));
  }
  if (!value.has_list_value() && !value.has_struct_value()) {
    SW_ASSIGN_OR_RETURN(items.emplace_back(), Scalar(value));
  }
  if (std::ranges::any_of(items, &std::string::empty)) return BadInput("an item is empty");
  return items;
}

absl::StatusOr<bool> Truth(const JsonValue& value) {
  if (value.has_bool_value()) return value.bool_value();
  bool truth = false;
  const std::string text = Scalar(value).value_or("");
  if (absl::SimpleAtob(text, &truth)) return truth;
  return BadInput("needs true or false", text.empty() ? "" : ", but is " + Quote(text));
}

absl::StatusOr<Struct> ParseObject(std::string_view json) {
  const absl::StatusOr<JsonDocument> document = JsonDocument::Parse(json);
  if (!document.ok()) {
    return BadInput(absl::StrReplaceAll(document.status().message(), {{", at line 1:", ":"}}));
  }
  Struct object;
  SW_RETURN_IF_ERROR(document->ReadInto(object));
  return object;
}

// Gathers one line's keys. It reads on after an error, so that the job still has its name.
class JobBuilder {
 public:
  explicit JobBuilder(int line) { job_.line = line; }

  void Fail(const absl::Status& status) { job_.status.Update(status); }

  void Add(std::string_view written, const JsonValue& value) {
    const absl::StatusOr<Key> key = FindKey(written);
    if (!key.ok()) return Fail(key.status());
    if (key->kind == Kind::kIgnored || value.has_null_value() ||
        (value.has_string_value() && absl::StripAsciiWhitespace(value.string_value()).empty())) {
      return;
    }
    const bool repeats = key->kind == Kind::kMany || key->name == "fix" || key->name == "settings";
    if (!repeats && !seen_.insert(key->name).second) {
      return Fail(BadInput("the key ", Quote(key->name), " is given twice"));
    }
    Fail(At(key->name, Read(*key, value)));
  }

  // A cell may hold a JSON list or object.
  void AddCell(std::string_view column, const std::string& cell) {
    JsonValue value;
    value.set_string_value(cell);
    const absl::StatusOr<Key> key = FindKey(column);
    if (key.ok() && key->kind != Kind::kText && LooksLikeJson(cell)) {
      const absl::StatusOr<Struct> object = ParseObject(absl::StrCat("{\"cell\":", cell, "}"));
      if (object.ok() && object->fields_size() == 1) value = object->fields().at("cell");
    }
    Add(column, value);
  }

  JobLine Take() && {
    for (const std::string_view needed : {"name", "model", "cluster"}) {
      if (!seen_.contains(needed)) Fail(BadInput("the job has no ", Quote(needed)));
    }
    job_.evaluated = seen_.contains("layout") || seen_.contains("from");
    for (JobLine::Flag& flag : search_) {
      // A table may give every row a time limit.
      constexpr std::array kEfforts = {"time-limit", "gap", "seed", "full-sweep"};
      if (!job_.evaluated) {
        job_.flags.push_back(std::move(flag));
      } else if (std::ranges::count(kEfforts, flag.name) == 0) {
        Fail(BadInput(Quote(flag.name), " is for a search, and a job with 'layout' or 'from' is ",
                      "only evaluated; give each a line of its own"));
      }
    }
    if (job_.export_format.empty() && !job_.launch.empty()) {
      Fail(BadInput(Quote(job_.launch[0].name),
                    " needs the key 'export', with a format such as megatron"));
    }
    std::ranges::sort(job_.flags);
    std::ranges::sort(job_.launch);
    return std::move(job_);
  }

 private:
  absl::Status Read(const Key& key, const JsonValue& value) {
    if (key.kind == Kind::kSwitch) {
      SW_ASSIGN_OR_RETURN(const bool on, Truth(value));
      if (on) FlagsOf(key).push_back({key.name, std::nullopt});
    } else if (key.kind == Kind::kText || key.kind == Kind::kNumber) {
      SW_ASSIGN_OR_RETURN(std::string text, Scalar(value));
      if (key.kind == Kind::kNumber) {
        SW_ASSIGN_OR_RETURN(text, Respell(text));
        text = WithoutSuffix(*key.option, text);
      }
      Set(key, std::move(text));
    } else {
      SW_ASSIGN_OR_RETURN(const std::vector<std::string> items, Items(value, key.kind));
      if (key.kind == Kind::kMany) {
        for (const std::string& item : items) Set(key, item);
      } else if (!items.empty()) {
        Set(key, absl::StrJoin(items, key.kind == Kind::kMesh ? "x" : ","));
      }
    }
    return absl::OkStatus();
  }

  std::vector<JobLine::Flag>& FlagsOf(const Key& key) {
    if (key.owner == Owner::kSearch) return search_;
    return key.owner == Owner::kLaunch ? job_.launch : job_.flags;
  }

  void Set(const Key& key, std::string text) {
    const std::string& name = key.name;
    if (name == "name") {
      job_.name = std::move(text);
    } else if (name == "model") {
      job_.model = std::move(text);
    } else if (name == "cluster") {
      job_.cluster = std::move(text);
    } else if (name == "threads") {
      job_.threads = std::move(text);
    } else if (name == "from") {
      job_.from = std::move(text);
    } else if (name == "export") {
      job_.export_format = std::move(text);
    } else {
      FlagsOf(key).push_back({name, std::move(text)});
    }
  }

  JobLine job_;
  std::vector<JobLine::Flag> search_;
  absl::flat_hash_set<std::string> seen_;
};

struct Line {
  int number;
  std::string_view text;
};

// Without comments and blank lines. Nothing if there are more than `most`.
std::optional<std::vector<Line>> SplitLines(std::string_view text, size_t most) {
  std::vector<Line> lines;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view plain = absl::StripAsciiWhitespace(line);
    if (plain.empty() || plain.starts_with('#')) continue;
    if (lines.size() == most) return std::nullopt;
    lines.push_back({number, line});
  }
  return lines;
}

absl::Status CheckLength(const Line& line) {
  if (line.text.size() <= kMaxJobLineBytes) return absl::OkStatus();
  return BadInput("the line is over the limit of ", FormatCount(kMaxJobLineBytes), " bytes");
}

absl::Status ReadObject(const Line& line, JobBuilder& job) {
  SW_RETURN_IF_ERROR(CheckLength(line));
  SW_ASSIGN_OR_RETURN(const Struct object, ParseObject(line.text));
  for (const auto& [key, value] : Sorted(object)) job.Add(key, *value);
  return absl::OkStatus();
}

absl::StatusOr<JobFile> ReadJsonLines(const std::vector<Line>& lines) {
  const std::string_view first = absl::StripAsciiWhitespace(lines.front().text);
  const std::string_view last = absl::StripAsciiWhitespace(lines.back().text);
  if ((first.starts_with('[') && last.ends_with(']')) || (first == "{" && last == "}")) {
    return BadInput("write each job as one object on a line of its own, with no list around them");
  }
  JobFile file;
  for (const Line& line : lines) {
    JobBuilder job(line.number);
    job.Fail(ReadObject(line, job));
    file.jobs.push_back(std::move(job).Take());
  }
  return file;
}

// A row is one line, so that a stray quotation mark cannot swallow the next.
absl::StatusOr<std::vector<std::string>> Cells(const Line& line, char separator) {
  SW_RETURN_IF_ERROR(CheckLength(line));
  absl::StatusOr<std::vector<CsvRow>> rows = ParseCsv(line.text, {0, line.number, separator, 0});
  if (!rows.ok()) return BadInput("a quotation mark is not closed on this line");
  return rows->empty() ? std::vector<std::string>() : std::move(rows->front().cells);
}

absl::StatusOr<JobFile> ReadTable(const std::vector<Line>& lines, const CsvHeader& header) {
  JobFile file;
  if (header.titles > 0) {
    file.warnings.push_back(
        absl::StrCat("the text above the header, on line ", header.line, ", is ignored"));
  }
  std::vector<std::string> columns;
  for (const Line& line : lines) {
    if (line.number < header.line) continue;
    const absl::StatusOr<std::vector<std::string>> cells = Cells(line, header.separator);
    if (line.number == header.line) {
      SW_ASSIGN_OR_RETURN(columns, At(absl::StrCat("line ", line.number), cells));
    }
    // Files that were joined repeat their header.
    if (cells.ok() && (cells->empty() || *cells == columns)) continue;
    JobBuilder job(line.number);
    job.Fail(cells.status());
    for (size_t i = 0; cells.ok() && i < cells->size(); ++i) {
      const std::string& cell = (*cells)[i];
      if (cell.empty()) continue;
      if (i < columns.size() && !columns[i].empty()) {
        job.AddCell(columns[i], cell);
      } else if (i > 0) {  // A first column without a name numbers the rows.
        job.Fail(BadInput("cell ", i + 1, ", ", Quote(cell),
                          ", has no header; a value with commas needs quotation marks"));
      }
    }
    file.jobs.push_back(std::move(job).Take());
  }
  return file;
}

absl::Status CheckName(const std::string& name) {
  if (name.size() > kMaxJobNameBytes) {
    return BadInput("the name is over the limit of ", kMaxJobNameBytes, " bytes");
  }
  if (Printable(name) != name) {
    return BadInput("the name has a control character, or the file is not saved as UTF-8");
  }
  if (name.starts_with('.') || name.find_first_of("/\\") != std::string::npos) {
    return BadInput("the name becomes a file's, so it cannot start with '.' or hold '/' or '\\'");
  }
  return absl::OkStatus();
}

// Some file systems ignore letter case.
void ClaimNames(std::vector<JobLine>& jobs) {
  absl::flat_hash_map<std::string, const JobLine*> owners;
  for (JobLine& job : jobs) {
    if (job.name.empty()) continue;
    if (const absl::Status safe = CheckName(job.name); !safe.ok()) {
      job.status.Update(safe);
      continue;
    }
    const JobLine* owner = owners.emplace(absl::AsciiStrToLower(job.name), &job).first->second;
    job.owns_name = owner == &job;
    if (job.owns_name) continue;
    job.status.Update(BadInput("line ", owner->line, " has this name already",
                               owner->name == job.name ? "" : ", but for letter case"));
  }
}

}  // namespace

absl::StatusOr<JobFile> ParseJobs(std::string_view bytes) {
  if (bytes.size() > kMaxJobFileBytes) {
    return BadInput("the file is over the limit of ", kMaxJobFileBytes >> 20, " MiB");
  }
  const std::string text = absl::StrReplaceAll(DecodeText(bytes), {{"\r\n", "\n"}, {"\r", "\n"}});
  const absl::Status too_many =
      BadInput("the file is over the limit of ", FormatCount(kMaxJobs), " jobs");
  // A table has a header, and may have titles and empty rows.
  const std::optional<std::vector<Line>> lines = SplitLines(text, 2 * kMaxJobs);
  if (!lines) return too_many;
  if (lines->empty()) return BadInput("the file has no jobs");
  const auto is_json = [](const Line& line) { return LooksLikeJson(line.text); };
  const std::optional<CsvHeader> header =
      is_json(lines->front()) ? std::nullopt : FindCsvHeader(text, "model");
  if (!header && std::ranges::none_of(*lines, is_json)) {
    return BadInput("give a JSON object on each line, or CSV with the columns name, model and ",
                    "cluster, as UTF-8 or UTF-16");
  }
  SW_ASSIGN_OR_RETURN(JobFile file, header ? ReadTable(*lines, *header) : ReadJsonLines(*lines));
  if (file.jobs.empty()) return BadInput("the file has no jobs");
  if (file.jobs.size() > kMaxJobs) return too_many;
  ClaimNames(file.jobs);
  return file;
}

}  // namespace shardwright
