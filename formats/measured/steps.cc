#include "formats/measured/steps.h"

#include <cmath>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/readers.h"

namespace shardwright {
namespace {

constexpr std::array kColumns = {"name", "model", "step_seconds", "layout",   "plan",    "batch",
                                 "seq",  "dtype", "optimizer",    "nic_gbps", "runtime", "cluster"};
constexpr std::array kLayoutColumns = {
    "dp",   "tp",        "pp",        "vpp",     "cp", "ep", "micro", "micro_batches",
    "zero", "recompute", "attention", "cp_mode", "sp"};

class TableReader {
 public:
  explicit TableReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  absl::Status ReadHeader(const CsvRow& header) {
    std::vector<std::string> unknown;
    for (size_t i = 0; i < header.cells.size(); ++i) {
      const std::string key = Keyword(header.cells[i]);
      if (key.empty()) continue;
      if (!columns_.emplace(key, i).second) {
        return BadInput("the column ", Quote(header.cells[i]), " stands twice");
      }
      if (std::ranges::count(kColumns, key, Keyword) +
              std::ranges::count(kLayoutColumns, key, Keyword) ==
          0) {
        unknown.push_back(header.cells[i]);
      }
    }
    width_ = header.cells.size();
    if (!unknown.empty()) result_.add_warnings("these columns are ignored: " + QuoteList(unknown));
    for (const char* needed : {"model", "step_seconds"}) {
      if (!columns_.contains(Keyword(needed))) return BadInput("there is no column '", needed, "'");
    }
    return absl::OkStatus();
  }

  absl::Status ReadRow(const CsvRow& row) {
    row_ = &row;
    for (size_t i = width_; i < row.cells.size(); ++i) {
      if (row.cells[i].empty()) continue;
      return BadInput("it has ", row.cells.size(), " cells, and the header ", width_,
                      "; a layout with commas needs quotation marks");
    }
    v1::StepTiming& step = *result_.add_steps();
    step.set_name(Cell("name").empty() ? absl::StrCat("line ", row.line) : Printable(Cell("name")));
    SW_ASSIGN_OR_RETURN(const double seconds, Number("step_seconds"));
    if (seconds == 0) return BadInput("step_seconds is empty");
    step.set_seconds(seconds);
    SW_RETURN_IF_ERROR(ReadOptions(*step.mutable_options()));
    SW_RETURN_IF_ERROR(ReadSubject(step));
    if (const std::string cluster = Cell("cluster"); !cluster.empty()) {
      std::error_code error;
      SW_ASSIGN_OR_RETURN(
          *step.mutable_cluster(),
          ReadCluster(std::filesystem::exists(Path("cluster"), error) ? Path("cluster") : cluster));
    }
    if (Cell("model").empty()) return BadInput("model is empty");
    const auto [known, added] = graphs_.try_emplace(Path("model"), result_.graphs_size());
    step.set_graph(known->second);
    if (!added) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(*result_.add_graphs(), ReadModel(Path("model")));
    return absl::OkStatus();
  }

  v1::Measurements Take() && { return std::move(result_); }

 private:
  std::string Cell(std::string_view column) const {
    const auto found = columns_.find(Keyword(column));
    return found != columns_.end() && found->second < row_->cells.size()
               ? row_->cells[found->second]
               : "";
  }
  std::string Path(std::string_view column) const { return (folder_ / Cell(column)).string(); }

  // 0 if the cell is empty. A spreadsheet may write a decimal comma.
  absl::StatusOr<double> Number(std::string_view column) const {
    const std::string text = Cell(column);
    double value = 0;
    if (text.empty() || (absl::SimpleAtod(absl::StrReplaceAll(text, {{",", "."}}), &value) &&
                         std::isfinite(value) && value > 0)) {
      return value;
    }
    return BadInput(column, " is ", Quote(text), "; give a positive number");
  }

  absl::StatusOr<int64_t> Whole(std::string_view column) const {
    SW_ASSIGN_OR_RETURN(const double value, Number(column));
    if (value == std::floor(value) && value <= static_cast<double>(kMaxElements) &&
        Cell(column).find(',') == std::string::npos) {
      return static_cast<int64_t>(value);
    }
    return BadInput(column, " is ", Quote(Cell(column)),
                    "; give a whole number, without separators");
  }

  absl::Status ReadOptions(v1::JobOptions& options) const {
    SW_ASSIGN_OR_RETURN(const int64_t batch, Whole("batch"));
    SW_ASSIGN_OR_RETURN(const int64_t seq, Whole("seq"));
    SW_ASSIGN_OR_RETURN(const double nic_gbps, Number("nic_gbps"));
    if (const std::string cell = Cell("nic_gbps");
        cell.size() > 4 && cell[cell.size() - 4] == ',') {
      return BadInput("nic_gbps is ", Quote(cell), "; write it without a comma");
    }
    options.set_batch(batch);
    options.set_seq(seq);
    options.set_nic_gbps(nic_gbps);
    options.set_dtype(Printable(Cell("dtype")));
    options.set_runtime(Printable(Cell("runtime")));
    const std::string optimizer = Keyword(Cell("optimizer"));
    if (optimizer.empty()) return absl::OkStatus();
    if (optimizer != "adamw" && optimizer != "sgd") {
      return BadInput("optimizer is ", Quote(Cell("optimizer")), "; use adamw or sgd");
    }
    options.set_optimizer(optimizer == "sgd" ? v1::OPTIMIZER_SGD : v1::OPTIMIZER_ADAMW);
    return absl::OkStatus();
  }

  absl::Status ReadSubject(v1::StepTiming& step) const {
    std::string layout = Cell("layout");
    for (const char* key : kLayoutColumns) {
      if (!Cell(key).empty()) {
        absl::StrAppend(&layout, layout.empty() ? "" : ",", key, "=", Cell(key));
      }
    }
    if (layout.empty() == Cell("plan").empty()) return BadInput("give either a layout or a plan");
    step.set_layout(Printable(layout));
    if (!layout.empty()) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(*step.mutable_plan(), ReadPlan(Path("plan")));
    return absl::OkStatus();
  }

  std::filesystem::path folder_;
  std::map<std::string, size_t> columns_;
  size_t width_ = 0;
  std::map<std::string, int> graphs_;
  const CsvRow* row_ = nullptr;
  v1::Measurements result_;
};

}  // namespace

absl::StatusOr<v1::Measurements> ReadSteps(const std::vector<CsvRow>& rows,
                                           const std::filesystem::path& folder) {
  if (rows.size() < 2) {
    return BadInput("the table needs a header, and a row for each measured step");
  }
  TableReader reader(folder);
  SW_RETURN_IF_ERROR(reader.ReadHeader(rows[0]));
  for (size_t i = 1; i < rows.size(); ++i) {
    SW_RETURN_IF_ERROR(At(absl::StrCat("line ", rows[i].line), reader.ReadRow(rows[i])));
  }
  return std::move(reader).Take();
}

}  // namespace shardwright
