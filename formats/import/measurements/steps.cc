#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/hub/name.h"
#include "formats/import/measurements/quantity.h"
#include "formats/import/measurements/read.h"
#include "formats/import/model.h"
#include "formats/import/readers.h"
#include "formats/proto/units.h"

namespace shardwright {
namespace {

constexpr std::string_view kTime = "step_seconds";
constexpr std::array kColumns = {"name",
                                 "model",
                                 "step_seconds",
                                 "layout",
                                 "plan",
                                 "batch",
                                 "seq",
                                 "dtype",
                                 "optimizer",
                                 "nic_gbps",
                                 "runtime",
                                 "cluster",
                                 "lora",
                                 "lora_targets",
                                 "mtp",
                                 "grad_dtype",
                                 "optimizer_state",
                                 "expert_imbalance",
                                 "batch_tokens"};
constexpr std::array kLayoutColumns = {"dp",        "tp",        "pp",        "vpp",
                                       "cp",        "ep",        "micro",     "micro_batches",
                                       "zero",      "recompute", "attention", "cp_mode",
                                       "sp",        "schedule",  "replicate", "etp",
                                       "overlap",   "offload",   "compile",   "cuda_graphs",
                                       "fused_loss"};
constexpr std::array<std::string_view, 4> kSwitches = {"sp", "compile", "cuda_graphs",
                                                       "fused_loss"};
constexpr std::array<std::string_view, 3> kLists = {"recompute", "overlap", "offload"};

// What a header's cell says: a column, as a keyword, and perhaps its unit.
struct Heading {
  std::string key, unit;
};

// "seq (tokens)" is the column seq. "step_ms" and "Step time [ms]" are that of the times.
Heading HeadingOf(std::string_view cell) {
  const size_t bracket = std::min(cell.find_first_of("(["), cell.size());
  Heading heading{Keyword(cell.substr(0, bracket)), std::string(Unbracketed(cell.substr(bracket)))};
  std::string_view rest = heading.key;
  if (!absl::ConsumePrefix(&rest, "step")) return heading;
  const bool timed = absl::ConsumePrefix(&rest, "time") || absl::ConsumePrefix(&rest, "duration");
  absl::ConsumePrefix(&rest, "in");
  // "steps" counts them.
  const bool has_unit =
      SecondsIn(rest) && (timed || rest != "s" || cell.find_first_of("_ ") < bracket);
  if (!has_unit && !(rest.empty() && (timed || SecondsIn(heading.unit)))) return heading;
  return {Keyword(kTime), heading.unit.empty() ? std::string(rest) : heading.unit};
}

bool IsTimeColumn(std::string_view cell) { return HeadingOf(cell).key == Keyword(kTime); }

// Empty, or only a dash.
bool StatesNothing(std::string_view cell) { return Keyword(Unbracketed(cell)).empty(); }

bool IsSummaryLabel(std::string_view cell) {
  constexpr std::array kLabels = {"total",   "subtotal", "grandtotal", "sum",
                                  "average", "avg",      "mean",       "median"};
  const std::string key = Keyword(cell);
  return std::ranges::any_of(kLabels,
                             [&](std::string_view label) { return key.starts_with(label); });
}

class TableReader {
 public:
  TableReader(const std::vector<CsvRow>& rows, char separator, std::filesystem::path folder,
              bool trust_remote_code)
      : rows_(rows),
        separator_(separator),
        folder_(std::move(folder)),
        trust_remote_code_(trust_remote_code) {}

  absl::StatusOr<v1::Measurements> Read(int titles) && {
    result_.set_skipped_lines(titles);
    for (const CsvRow& row : rows_) {
      row_ = &row;
      SW_RETURN_IF_ERROR(At(absl::StrCat("line ", row.line), ReadAnyRow()));
    }
    if (result_.steps().empty()) {
      return BadInput("the table needs a header, and a row for each measured step");
    }
    return std::move(result_);
  }

 private:
  absl::Status ReadAnyRow() {
    // Tables that were joined repeat the header.
    if (row_ == &rows_[0] || (std::ranges::count(row_->cells, "model", Keyword) > 0 &&
                              std::ranges::any_of(row_->cells, IsTimeColumn))) {
      return ReadHeader();
    }
    if (IsUnitsRow()) {
      for (auto& [key, column] : columns_) {
        const std::string cell = Cell(key);
        if (!StatesNothing(cell)) column.unit = Unbracketed(cell);
      }
    } else if (!IsSummaryOrNote()) {
      return ReadStep();
    }
    result_.set_skipped_lines(result_.skipped_lines() + 1);
    return absl::OkStatus();
  }

  absl::Status ReadHeader() {
    const std::vector<std::string>& cells = row_->cells;
    const bool has_seconds = std::ranges::count(cells, Keyword(kTime), Keyword) > 0;
    std::vector<std::string> unknown;
    columns_.clear();
    for (size_t i = 0; i < cells.size(); ++i) {
      const Heading heading = HeadingOf(cells[i]);
      if (heading.key.empty()) continue;
      const bool known = std::ranges::count(kColumns, heading.key, Keyword) > 0 ||
                         std::ranges::count(kLayoutColumns, heading.key, Keyword) > 0;
      const bool spare = has_seconds && IsTimeColumn(cells[i]) && Keyword(cells[i]) != heading.key;
      if (!known || spare) {
        unknown.push_back(cells[i]);
      } else if (!columns_.emplace(heading.key, Column{i, heading.unit}).second) {
        return BadInput("the column ", Quote(cells[i]), " stands twice");
      }
    }
    width_ = cells.size();
    SW_RETURN_IF_ERROR(CheckUnknown(unknown));
    for (const char* needed : {"model", "step_seconds"}) {
      if (!columns_.contains(Keyword(needed))) return BadInput("there is no column '", needed, "'");
    }
    if (row_ == &rows_[0]) FindDecimalMark();
    return absl::OkStatus();
  }

  // Without a column that was misspelt, the steps would be evaluated as other jobs.
  absl::Status CheckUnknown(const std::vector<std::string>& unknown) {
    constexpr size_t kShortestTellingName = 5;
    std::vector<std::string> absent(kColumns.begin(), kColumns.end());
    absent.insert(absent.end(), kLayoutColumns.begin(), kLayoutColumns.end());
    std::erase_if(absent, [&](const std::string& name) {
      return name.size() < kShortestTellingName || columns_.contains(Keyword(name));
    });
    for (const std::string& name : unknown) {
      const std::string meant = Suggestion(name, absent);
      if (meant.empty() || name.size() < kShortestTellingName) continue;
      return BadInput("unknown column ", Quote(name), meant, " If not, give it another name");
    }
    const std::string warning = "these columns are ignored: " + QuoteList(unknown);
    if (!unknown.empty() && row_ == &rows_[0]) result_.add_warnings(warning);
    return absl::OkStatus();
  }

  // From the numbers that can be read in only one way, if they all agree.
  void FindDecimalMark() {
    std::set<char> marks;
    for (const CsvRow& row : rows_) {
      for (const std::string_view column : {"step_seconds", "nic_gbps", "batch", "seq"}) {
        const std::vector<ParsedNumber> readings =
            ReadingsOf(SplitUnit(CellOf(row, column)).first, column == "batch" || column == "seq");
        if (readings.size() == 1) marks.insert(readings[0].decimal_mark);
      }
    }
    if (marks.size() == 1) decimal_mark_ = *marks.begin();
  }

  bool NamesModel() const {
    std::error_code error;
    const std::string model = Cell("model");
    if (model.empty() || Keyword(model) == "n/a") return false;
    return std::filesystem::exists(Path("model"), error) || hub::ParseName(model, folder_);
  }

  bool IsUnitsRow() const {
    const auto is_number = [](const std::string& cell) { return !SplitUnit(cell).first.empty(); };
    return !NamesModel() && std::ranges::none_of(row_->cells, is_number) &&
           (SecondsIn(Unbracketed(Cell(kTime))) ||
            (row_ == &rows_[1] && StatesNothing(Cell(kTime))));
  }

  // A row of totals or averages, or a line of text below the table.
  bool IsSummaryOrNote() const {
    if (NamesModel()) return false;
    const auto filled = [](const std::string& cell) { return !cell.empty(); };
    if (Cell(kTime).empty()) return std::ranges::count_if(row_->cells, filled) == 1;
    if (!Cell("layout").empty() || !Cell("plan").empty()) return false;
    if (IsSummaryLabel(*std::ranges::find_if(row_->cells, filled))) return true;
    return row_ == &rows_.back() && Cell("model").empty() && IsSumOfSteps();
  }

  bool IsSumOfSteps() const {
    double sum = 0;
    for (const v1::StepTiming& step : result_.steps()) sum += step.seconds();
    return result_.steps_size() > 1 && std::abs(Seconds().value_or(0) / sum - 1) < 0.01;
  }

  absl::Status ReadStep() {
    const CsvRow& row = *row_;
    for (size_t i = width_; i < row.cells.size(); ++i) {
      if (row.cells[i].empty()) continue;
      return BadInput("it has ", row.cells.size(), " cells, and the header ", width_,
                      "; a layout with commas needs quotation marks");
    }
    v1::StepTiming& step = *result_.add_steps();
    step.set_name(Cell("name").empty() ? absl::StrCat("line ", row.line) : Printable(Cell("name")));
    SW_ASSIGN_OR_RETURN(const double seconds, Seconds());
    step.set_seconds(seconds);
    SW_RETURN_IF_ERROR(ReadOptions(*step.mutable_options()));
    SW_RETURN_IF_ERROR(ReadLayoutOrPlan(step));
    if (const std::string cluster = Cell("cluster"); !cluster.empty()) {
      std::error_code error;
      SW_ASSIGN_OR_RETURN(
          *step.mutable_cluster(),
          ReadCluster(std::filesystem::exists(Path("cluster"), error) ? Path("cluster") : cluster));
    }
    if (Cell("model").empty()) return BadInput("model is empty");
    return ReadGraph(step);
  }

  // Rows share a model's graph, but a captured one only if they have the same job.
  absl::Status ReadGraph(v1::StepTiming& step) {
    v1::JobOptions options = step.options();
    options.set_trust_remote_code(trust_remote_code_);
    const v1::JobOptions& planned = step.plan().options();
    const std::string model =
        absl::StrCat(options.mtp(), " ", planned.mtp(), " ",
                     planned.dims().empty() ? "" : Cell("plan"), " ", Cell("model"));
    const std::pair<std::string, std::string> any_job(model, "");
    const std::pair this_job(model, absl::StrCat(options.batch(), " ", options.seq(), " ",
                                                 options.dtype(), " ", Cell("plan")));
    if (!graphs_.contains(any_job) && !graphs_.contains(this_job)) {
      SW_ASSIGN_OR_RETURN(
          LoadedModel loaded,
          LoadModel(Cell("model"), options,
                    {.folder = folder_, .plan = step.has_plan() ? &step.plan() : nullptr}));
      graphs_[loaded.captured ? this_job : any_job] = result_.graphs_size();
      *result_.add_graphs() = std::move(loaded.graph);
    }
    const bool captured = graphs_.contains(this_job);
    if (captured) ClearCapturedOptions(*step.mutable_options());
    step.set_graph(graphs_.at(captured ? this_job : any_job));
    return absl::OkStatus();
  }

  std::string CellOf(const CsvRow& row, std::string_view column) const {
    const auto found = columns_.find(Keyword(column));
    return found != columns_.end() && found->second.index < row.cells.size()
               ? row.cells[found->second.index]
               : "";
  }
  std::string Cell(std::string_view column) const { return CellOf(*row_, column); }
  std::string Stated(std::string_view column) const {
    return StatesNothing(Cell(column)) ? "" : Cell(column);
  }
  std::string Path(std::string_view column) const { return (folder_ / Cell(column)).string(); }

  // The cell's own, or else the column's.
  std::string UnitOf(std::string_view column) const {
    const std::string own = SplitUnit(Cell(column)).second;
    return own.empty() ? columns_.at(Keyword(column)).unit : own;
  }

  // Without its unit, and 0 if the cell is empty. `mark` is the decimal mark to take where the
  // table shows none, or 0 to refuse such a number.
  absl::StatusOr<double> Number(std::string_view column, bool whole, char mark) const {
    const std::string text = Cell(column);
    if (text.empty()) return 0;
    const std::vector<ParsedNumber> readings = ReadingsOf(SplitUnit(text).first, whole);
    if (readings.empty()) {
      return BadInput(column, " is ", Quote(text), "; give a positive ", whole ? "whole " : "",
                      "number");
    }
    if (readings.front().value == readings.back().value) return readings[0].value;
    if (!absl::StrContains(text, ',')) mark = '.';
    const auto meant =
        std::ranges::find(readings, decimal_mark_.value_or(mark), &ParsedNumber::decimal_mark);
    if (meant != readings.end()) return meant->value;
    return BadInput(column, " is ", Quote(text), ", which may be ", readings[0].value, " or ",
                    readings[1].value, "; write it without a comma");
  }

  // A table with commas between its cells does not also have them as decimal marks.
  char MarkShownBySeparator() const { return separator_ == ',' ? '.' : '\0'; }

  absl::StatusOr<double> Seconds() const {
    if (Cell(kTime).empty()) return BadInput(kTime, " is empty");
    const std::string unit = UnitOf(kTime);
    const std::optional<double> scale = SecondsIn(unit);
    // No step takes thousands of seconds.
    SW_ASSIGN_OR_RETURN(const double number,
                        Number(kTime, false, scale >= 1 ? ',' : MarkShownBySeparator()));
    if (scale) return number * *scale;
    return BadInput("the time ", Quote(Cell(kTime)), " has ",
                    unit.empty() ? "no unit" : "the unit " + Quote(unit),
                    "; use s, ms, us or min, or name the column step_seconds or step_ms");
  }

  // A count such as 8k, or "4M tokens". Nothing if the cell has no such suffix.
  std::optional<int64_t> Suffixed(std::string_view column) const {
    const std::string cell = Cell(column);
    const std::string_view text = WithoutTokensUnit(cell).value_or(cell);
    if (column == "nic_gbps" || text.empty() || !absl::ascii_isalpha(text.back())) {
      return std::nullopt;
    }
    const absl::StatusOr<int64_t> count = ParseCount(column, text, 1);
    return count.ok() ? std::optional(*count) : std::nullopt;
  }

  // `units` are the keywords that may stand for the column's one unit.
  absl::Status CheckUnit(std::string_view column,
                         std::initializer_list<std::string_view> units) const {
    if (Cell(column).empty()) return absl::OkStatus();
    const std::string unit = Suffixed(column) ? columns_.at(Keyword(column)).unit : UnitOf(column);
    const bool bytes = unit.starts_with("GB") && !absl::StrContainsIgnoreCase(unit, "bit");
    if (Keyword(unit).empty() || (!bytes && std::ranges::count(units, Keyword(unit)) > 0)) {
      return absl::OkStatus();
    }
    return BadInput(column, " is in ", Quote(unit), "; give it in ", *units.begin());
  }

  absl::StatusOr<int64_t> Whole(std::string_view column) const {
    if (const std::optional<int64_t> count = Suffixed(column)) return *count;
    SW_ASSIGN_OR_RETURN(const double value, Number(column, true, MarkShownBySeparator()));
    return SaturatingCast(value);
  }

  absl::StatusOr<int64_t> WholeOrNone(std::string_view column) const {
    const std::string text = Keyword(Stated(column));
    return text == "none" || text.find_first_not_of("0.,") == std::string::npos ? 0 : Whole(column);
  }

  // As a layout has it. A sheet may write a switch as TRUE, 2 as 2.0, and a list with commas.
  std::string LayoutValue(std::string_view key) const {
    const std::string cell = Stated(key);
    if (bool on = false; std::ranges::count(kSwitches, key) > 0 && absl::SimpleAtob(cell, &on)) {
      return on ? "1" : "0";
    }
    if (!SplitUnit(cell).first.empty() && SplitUnit(cell).second.empty()) {
      const absl::StatusOr<int64_t> number = WholeOrNone(key);
      return number.ok() ? absl::StrCat(*number) : cell;
    }
    if (std::ranges::count(kLists, key) == 0) return cell;
    return absl::StrJoin(absl::StrSplit(cell, absl::ByAnyChar(",;+"), absl::SkipWhitespace()), "+");
  }

  // The column `batch` counts tokens if its cell says so.
  absl::Status ReadSizes(v1::JobOptions& options) const {
    SW_ASSIGN_OR_RETURN(const int64_t batch, Whole("batch"));
    SW_ASSIGN_OR_RETURN(const int64_t tokens, Whole("batch_tokens"));
    SW_ASSIGN_OR_RETURN(const int64_t seq, Whole("seq"));
    const bool in_tokens = WithoutTokensUnit(Cell("batch")).has_value();
    if (batch > 0 && tokens > 0) return BadInput("give batch or batch_tokens, not both");
    if (!in_tokens) {
      SW_RETURN_IF_ERROR(CheckUnit("batch", {"samples", "sequences", "seqs", "rows", "examples",
                                             "images", "count", "global", "n", "#"}));
    }
    for (const std::string_view column : {"seq", in_tokens ? "batch" : "batch_tokens"}) {
      SW_RETURN_IF_ERROR(CheckUnit(column, {"tokens", "tok", "count", "n", "#"}));
    }
    v1::JobOptions given;
    given.set_batch(in_tokens ? 0 : batch);
    given.set_batch_tokens(in_tokens ? batch : tokens);
    given.set_seq(seq);
    SW_ASSIGN_OR_RETURN(const int64_t samples, BatchOf(given));
    options.set_batch(samples);
    options.set_seq(seq);
    return absl::OkStatus();
  }

  absl::Status ReadOptions(v1::JobOptions& options) const {
    SW_RETURN_IF_ERROR(ReadSizes(options));
    SW_ASSIGN_OR_RETURN(const double nic_gbps, Number("nic_gbps", false, '\0'));
    SW_RETURN_IF_ERROR(CheckUnit("nic_gbps", {"gbit/s", "gbps", "gb/s"}));
    options.set_nic_gbps(nic_gbps);
    options.set_dtype(Printable(Cell("dtype")));
    options.set_runtime(Printable(Cell("runtime")));
    options.set_grad_dtype(Printable(Stated("grad_dtype")));
    options.set_optimizer_state(Printable(Stated("optimizer_state")));
    SW_ASSIGN_OR_RETURN(const int64_t lora, WholeOrNone("lora"));
    SW_ASSIGN_OR_RETURN(const int64_t mtp, WholeOrNone("mtp"));
    SW_ASSIGN_OR_RETURN(const double imbalance, Stated("expert_imbalance").empty()
                                                    ? 0
                                                    : Number("expert_imbalance", false, ','));
    options.set_lora(lora);
    options.set_mtp(static_cast<int32_t>(std::min<int64_t>(mtp, kMaxOperators)));
    options.set_expert_imbalance(imbalance);
    for (const std::string_view target : absl::StrSplit(
             Printable(Stated("lora_targets")), absl::ByAnyChar(",+ "), absl::SkipEmpty())) {
      options.add_lora_targets(target);
    }
    const std::string optimizer = Keyword(Cell("optimizer"));
    if (optimizer.empty()) return absl::OkStatus();
    for (int i = v1::OPTIMIZER_ADAMW; i <= v1::Optimizer_MAX; ++i) {
      if (Keyword(v1::Optimizer_Name(i)) != "optimizer" + optimizer) continue;
      options.set_optimizer(static_cast<v1::Optimizer>(i));
      return absl::OkStatus();
    }
    return BadInput("optimizer is ", Quote(Cell("optimizer")),
                    "; use adamw, sgd, muon, adafactor or adamw-8bit");
  }

  absl::Status ReadLayoutOrPlan(v1::StepTiming& step) const {
    std::string layout = Cell("layout");
    for (const char* key : kLayoutColumns) {
      if (const std::string value = LayoutValue(key); !value.empty()) {
        absl::StrAppend(&layout, layout.empty() ? "" : ",", key, "=", value);
      }
    }
    if (layout.empty() == Cell("plan").empty()) return BadInput("give either a layout or a plan");
    step.set_layout(Printable(layout));
    if (!layout.empty()) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(*step.mutable_plan(), ReadPlan(Path("plan")));
    return absl::OkStatus();
  }

  struct Column {
    size_t index;
    std::string unit;
  };

  const std::vector<CsvRow>& rows_;
  const char separator_;
  const std::filesystem::path folder_;
  const bool trust_remote_code_;
  std::map<std::string, Column> columns_;  // By keyword.
  size_t width_ = 0;
  std::optional<char> decimal_mark_;
  std::map<std::pair<std::string, std::string>, int> graphs_;  // By model and job.
  const CsvRow* row_ = nullptr;
  v1::Measurements result_;
};

}  // namespace

std::optional<CsvHeader> FindStepsHeader(std::string_view text) {
  const std::optional<CsvHeader> header = FindCsvHeader(text, IsTimeColumn);
  const std::optional<CsvHeader> of_models = FindCsvHeader(text, "model");
  // A log may have a line such as "step time" too.
  if (header && of_models && header->line == of_models->line) return header;
  return FindCsvHeader(text, kTime);
}

absl::StatusOr<v1::Measurements> ReadSteps(std::string_view text, const CsvHeader& header,
                                           const std::filesystem::path& folder,
                                           bool trust_remote_code) {
  SW_ASSIGN_OR_RETURN(const std::vector<CsvRow> rows, ParseCsv(text, header));
  return TableReader(rows, header.separator, folder, trust_remote_code).Read(header.titles);
}

}  // namespace shardwright
