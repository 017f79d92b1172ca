#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "formats/import/measurements/nccl.h"

namespace shardwright {
namespace {

using Lines = std::vector<const Words*>;

bool Has(const Words& words, std::string_view word) { return std::ranges::count(words, word) > 0; }

bool IsCommentMark(const std::string& word) { return Unprefixed(word).starts_with('#'); }

// What follows the two words, if the line has them side by side.
std::optional<std::string_view> After(const Words& words, std::string_view first,
                                      std::string_view second) {
  const auto found = std::ranges::adjacent_find(
      words, [&](const std::string& a, const std::string& b) { return a == first && b == second; });
  if (found == words.end()) return std::nullopt;
  return words.end() - found > 2 ? std::string_view(found[2]) : "";
}

bool IsSettings(const Words& words) { return Has(words, "nthread") && Has(words, "ngpus"); }
bool IsRankHeading(const Words& words) { return After(words, "using", "devices") == ""; }
bool IsColumnHeading(const Words& words) { return After(words, "algbw", "busbw").has_value(); }
bool IsFooter(const Words& words) { return After(words, "avg", "bus") == "bandwidth"; }

struct RankLine {
  NcclRank rank;
  std::string product;
};

// "Rank 3 [Group 0] Pid 7 on HOST device 3 [BUS] PRODUCT", and nothing that only has its words.
std::optional<RankLine> ParseRank(const Words& words) {
  auto at = std::ranges::find_if(words, [](const std::string& word) {
    return Unprefixed(word) == "rank" || Unprefixed(word) == "#rank";
  });
  const auto take = [&](std::string_view key, int& number) {
    const bool found = words.end() - at > 1 && at->ends_with(key) &&
                       absl::SimpleAtoi(at[1], &number) && number >= 0;
    if (found) at += 2;
    return found;
  };
  NcclRank rank;
  int pid = 0;
  if (!take("rank", rank.rank)) return std::nullopt;
  take("group", rank.group);
  if (!take("pid", pid) || words.end() - at < 2 || *at != "on") return std::nullopt;
  rank.host = at[1];
  at += 2;
  if (!take("device", rank.device)) return std::nullopt;
  if (at == words.end() || !at->starts_with('[') || !at->ends_with(']')) return RankLine{rank};
  rank.bus = *at;
  return RankLine{rank, absl::StrJoin(at + 1, words.end(), " ")};
}

// What a launcher has put just before `words[first]`, or has joined to it.
std::string_view LabelBefore(const Words& words, size_t first) {
  const std::string_view word = words[first];
  if (Unprefixed(word) != word) return word.substr(0, word.size() - Unprefixed(word).size());
  return first > 0 ? std::string_view(words[first - 1]) : "";
}

std::optional<std::string_view> LabelOf(const Words& words) {
  if (const std::optional<size_t> first = StartOfRow(words)) return LabelBefore(words, *first);
  const auto mark = std::ranges::find_if(words, IsCommentMark);
  if (mark == words.end()) return std::nullopt;
  return LabelBefore(words, mark - words.begin());
}

// srun -l and pdsh label the mixed lines of programs that run at once. A prefix that is not the
// same for a list of ranks and for its table, such as the time, is no label.
std::vector<Lines> LinesByProgram(const std::vector<Words>& lines) {
  std::map<std::string_view, size_t> programs;
  for (const Words& words : lines) {
    const std::optional<RankLine> line = ParseRank(words);
    if (line && line->rank.rank == 0) {
      programs.emplace(LabelOf(words).value_or(""), programs.size());
    }
  }
  const bool labelled = programs.size() > 1 && std::ranges::all_of(lines, [&](const Words& words) {
                          return (!StartOfRow(words) && !ParseRank(words)) ||
                                 programs.contains(LabelOf(words).value_or(""));
                        });
  std::vector<Lines> split(labelled ? programs.size() : 1);
  // The launcher's own command has no label, and is that of every program that follows.
  const Words* command = nullptr;
  Lines told(split.size());
  for (const Words& words : lines) {
    const auto found = labelled ? programs.find(LabelOf(words).value_or("")) : programs.end();
    const size_t program = found == programs.end() ? 0 : found->second;
    if (labelled && found == programs.end() && TestNamedBy(words)) {
      command = &words;
      continue;
    }
    if (std::exchange(told[program], command) != command) split[program].push_back(command);
    split[program].push_back(&words);
  }
  return split;
}

// Cuts one program's lines into runs. Other output may come anywhere, so only a line that
// nccl-tests itself prints ends a run.
class RunReader {
 public:
  explicit RunReader(std::vector<NcclRun>& runs) : runs_(runs) {}

  // False if the line is neither a row nor a comment.
  bool Read(const Words& words) {
    if (const std::optional<NcclRow> row = ParseRow(words)) {
      if (next_name_ && row->bytes < run_.rows.back().bytes) StartTable();
      run_.rows.push_back(*row);
      return true;
    }
    if (const std::optional<TestName> name = TestNamedBy(words)) {
      ReadName(*name);
    } else if (IsSettings(words)) {
      StartRun();
      int together = 1;
      run_.ranks.clear();
      run_.aggregated =
          absl::SimpleAtoi(After(words, "agg", "iters:").value_or(""), &together) && together > 1;
    } else if (IsRankHeading(words)) {
      StartRun();
      run_.ranks.clear();
    } else if (std::optional<RankLine> line = ParseRank(words)) {
      StartRun();
      run_.ranks.push_back(std::move(line->rank));
      if (run_.product.empty()) run_.product = std::move(line->product);
    } else if (IsColumnHeading(words)) {
      StartTable();
      run_.host_times = Has(words, "cputime");
    } else if (IsFooter(words)) {
      has_footer_ = true;
    }
    return std::ranges::any_of(words, IsCommentMark);
  }

  // Ends the run that has rows, if there is one.
  void StartRun() {
    has_footer_ = false;
    if (run_.rows.empty()) return;
    runs_.push_back(std::exchange(run_, {.name = std::exchange(next_name_, std::nullopt)}));
  }

 private:
  void ReadName(const TestName& name) {
    using enum TestName::Source;
    if (name.source == kTitle) StartRun();
    std::optional<TestName>& own = run_.rows.empty() ? run_.name : next_name_;
    if (name.source != kMention || !own || own->source == kMention) own = name;
  }

  // A second table before any footer is on the same ranks.
  void StartTable() {
    const bool same_ranks = !run_.rows.empty() && !has_footer_;
    StartRun();
    if (same_ranks) run_.ranks = runs_.back().ranks;
  }

  std::vector<NcclRun>& runs_;
  NcclRun run_;
  std::optional<TestName> next_name_;  // One that came after some rows.
  bool has_footer_ = false;
};

}  // namespace

bool LooksLikeNcclLog(const std::vector<Words>& lines) {
  return std::ranges::any_of(lines, [](const Words& words) {
    const std::optional<TestName> name = TestNamedBy(words);
    return IsSettings(words) || IsColumnHeading(words) || IsFooter(words) || ParseRow(words) ||
           (name && name->source != TestName::Source::kMention);
  });
}

absl::StatusOr<v1::Measurements> ReadNcclLog(const std::vector<Words>& lines,
                                             std::string_view file_name) {
  std::vector<NcclRun> runs;
  int64_t skipped = 0;
  for (const Lines& own : LinesByProgram(lines)) {
    RunReader reader(runs);
    for (const Words* words : own) skipped += reader.Read(*words) ? 0 : 1;
    reader.StartRun();
  }
  return TimingsOf(runs, file_name, skipped);
}

}  // namespace shardwright
