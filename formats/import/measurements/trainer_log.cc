// Every pattern is searched for within a line, so a launcher's prefix and a time may come first.
#include "formats/import/measurements/trainer_log.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "re2/re2.h"

namespace shardwright {
namespace {

template <typename... Targets>
bool Finds(std::string_view line, const LazyRE2& pattern, Targets*... targets) {
  return RE2::PartialMatch(line, *pattern, targets...);
}

// As Python prints it. None is absent.
void SetPrinted(trainers::Settings& settings, const std::string& name, std::string_view text) {
  const std::string_view value = absl::StripAsciiWhitespace(text);
  if (value == "None" || value == "null" || value == "[]" || value.empty()) return;
  if (absl::StrContains(name, "layout")) return settings.Set(name, {std::string(value)});
  settings.Set(name, absl::StrSplit(value, absl::ByAnyChar("[]', "), absl::SkipEmpty()));
}

class LogParser {
 public:
  std::vector<LoggedRun> Parse(std::string_view text) && {
    static const LazyRE2 kColour = {R"(\x1b\[[0-9;]*[A-Za-z])", RE2::Latin1};
    for (const std::string_view raw :
         absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
      std::string line(raw);
      if (absl::StrContains(line, '\x1b')) RE2::GlobalReplace(&line, *kColour, "");
      if (!ReadStep(line) && !ReadMegatronSettings(line) && !ReadDeepSpeedConfig(line)) {
        ReadTorchtitanFacts(line);
        ReadOtherLine(line);
      }
    }
    EndRun();
    return std::move(runs_);
  }

 private:
  using enum LoggedRun::Format;
  enum class Section : uint8_t { kNone, kArguments, kSummary };

  // Settings that follow readings belong to another start.
  void EndRun() {
    if (run_.readings.empty()) {
      // Evaluation has bars too, and they take less time in all.
      const auto longest = std::ranges::max_element(bars_, {}, [](const auto& bar) {
        const LoggedRun::Reading& last = bar.second.back();
        return static_cast<double>(last.step) * last.value;
      });
      if (longest == bars_.end() || (!of_trainer_ && run_.trainer.empty())) return;
      run_.readings = longest->second;
    }
    runs_.push_back(std::exchange(run_, {}));
    bars_.clear();
    disturbed_ = false;
  }
  void StartRun() {
    if (run_.readings.empty() && run_.trainer.empty()) bars_.clear();
    EndRun();
  }

  bool Add(LoggedRun::Format format, LoggedRun::Reading reading) {
    if (format > run_.format || !(reading.value > 0) || !std::isfinite(reading.value)) return true;
    if (format < run_.format) run_.readings.clear();
    run_.format = format;
    // Each rank may print it.
    if (!run_.readings.empty() && run_.readings.back().step == reading.step) return true;
    reading.disturbed |= std::exchange(disturbed_, false);
    run_.readings.push_back(reading);
    return true;
  }

  bool ReadStep(std::string_view line) {
    static const LazyRE2 kIteration = {
        R"(iteration\s+(\d+)\s*/.*elapsed time per iteration \((m?s)\):\s*([\d.]+))", RE2::Latin1};
    static const LazyRE2 kTiming = {R"(global_step: (\d+).*train_step_timing in s: ([\d.e+-]+))",
                                    RE2::Latin1};
    static const LazyRE2 kBatch = {R"(global[ _]batch[ _]size:\s*(\d+))", RE2::Latin1};
    static const LazyRE2 kSkipped = {R"(number of (?:skipped|nan) iterations:\s*[1-9])",
                                     RE2::Latin1};
    static const LazyRE2 kTokens = {R"(step:\s*(\d+)\s+loss:.*\b[tw]ps:\s*([\d,]+))", RE2::Latin1};
    static const LazyRE2 kIterTime = {R"(steps: (\d+) .*iter time \(s\): ([\d.]+))", RE2::Latin1};
    static const LazyRE2 kSamples = {
        R"((\d+), RunningAvgSamplesPerSec=.*CurrSamplesPerSec=([\d.e+-]+))", RE2::Latin1};
    static const LazyRE2 kBar = {
        R"(^(?:\s*\d+: |\[\w+\]:)?\s*\d+%\|[^|]*\|\s*(\d+)/(\d+) \[[^\]]*?,\s+([\d.]+)(s/it|it/s))",
        RE2::Latin1};
    LoggedRun::Reading own;
    std::string text;
    if (Finds(line, kIteration, &own.step, &text, &own.value)) {
      own.value *= text == "ms" ? 1e-3 : 1;
      own.disturbed = Finds(line, kSkipped);
      Finds(line, kBatch, &own.batch);
      return Add(kMegatron, own);
    }
    if (Finds(line, kTiming, &own.step, &own.value)) {
      Finds(line, kBatch, &own.batch);
      return Add(kNemo, own);
    }
    if (!absl::StrContains(line, "validat") && Finds(line, kTokens, &own.step, &text)) {
      std::erase(text, ',');
      return absl::SimpleAtod(text, &own.value) && Add(kTorchtitan, own);
    }
    if (Finds(line, kIterTime, &own.step, &own.value)) return Add(kPipeline, own);
    if (Finds(line, kSamples, &own.step, &own.value)) return Add(kDeepSpeed, own);
    if (int64_t total = 0;
        Finds(line, kBar, &own.step, &total, &own.value, &text) && own.value > 0) {
      if (text == "it/s") own.value = 1 / own.value;
      std::vector<LoggedRun::Reading>& bar = bars_[total];
      if (bar.empty() || bar.back().step != own.step) bar.push_back(own);
    }
    return false;  // Trainer's own line may follow its bar.
  }

  bool ReadMegatronSettings(std::string_view line) {
    static const LazyRE2 kHeading = {R"(-{10,} (end of )?arguments -{10,})", RE2::Latin1};
    static const LazyRE2 kArgument = {R"(\s(\w+) \.{2,} (.*))", RE2::Latin1};
    static const LazyRE2 kField = {R"(  ([a-z]\w+): (.*?)(?:\s+\(Mcore default.*)?$)", RE2::Latin1};
    std::string name, value;
    if (Finds(line, kHeading, &value)) {
      if (value.empty()) StartRun();
      section_ = value.empty() ? Section::kArguments : Section::kNone;
    } else if (absl::StrContains(line, "Configuration Summary (Non-Default") ||
               absl::StrContains(line, "- Task Configuration -")) {
      StartRun();
      run_.bridge = true;
      section_ = Section::kSummary;
    } else if (section_ == Section::kArguments && Finds(line, kArgument, &name, &value)) {
      SetPrinted(run_.megatron, name, value);
    } else if (section_ == Section::kSummary && run_.readings.empty() &&
               Finds(line, kField, &name, &value)) {
      if (run_.megatron.Find(name) == nullptr) SetPrinted(run_.megatron, name, value);
    } else {
      return false;
    }
    return true;
  }

  // DeepSpeed prints the file that it was given, with "auto" filled in.
  bool ReadDeepSpeedConfig(std::string_view line) {
    static const LazyRE2 kPart = {R"(("\w+"\s*:.*|[{}\]],?)\s*$)", RE2::Latin1};
    constexpr size_t kLongest = 1 << 20;
    std::string part;
    if (absl::StrContains(line, " json = {")) {
      if (!run_.deepspeed.empty()) StartRun();
      json_ = "{";
      open_braces_ = 1;
      return true;
    }
    if (open_braces_ <= 0 || json_.size() > kLongest || !Finds(line, kPart, &part)) return false;
    absl::StrAppend(&json_, part, "\n");
    open_braces_ += std::ranges::count(part, '{') - std::ranges::count(part, '}');
    if (open_braces_ <= 0) {
      run_.deepspeed = trainers::ParseHjson(json_).value_or(trainers::Settings());
    }
    return true;
  }

  void ReadTorchtitanFacts(std::string_view line) {
    static const LazyRE2 kDegree = {R"(\b(\w+)=(\d+))", RE2::Latin1};
    static const LazyRE2 kOldMesh = {
        R"(Building \d-D device mesh with [\[(](.*)[\])], [\[(](.*)[\])])", RE2::Latin1};
    static const LazyRE2 kFacts[] = {
        {R"(Trainer is initialized.*global batch size (?P<batch>\d+))", RE2::Latin1},
        {R"((?:Trainer is initialized|Training starts).*local batch size (?P<local_batch>\d+))",
         RE2::Latin1},
        {R"(Training starts.*global batch size (?P<batch>\d+))", RE2::Latin1},
        {R"((?:Trainer is initialized|Training starts).*(?:sequence|context) length (?P<seq>\d+))",
         RE2::Latin1},
        {R"(Trainer is initialized with (?P<local_tokens>\d+) tokens per DP rank)", RE2::Latin1},
        {R"(Trainer is initialized.* (?P<tokens>\d+) tokens per train step)", RE2::Latin1},
        {R"(Applied (?P<recompute>\w+) activation checkpointing)", RE2::Latin1},
        {R"(Applied (?P<recompute>\w+) to \d+ transformer blocks)", RE2::Latin1},
        {R"((?P<compile>Compiling) each Transformer)", RE2::Latin1},
        {R"(Applied CPU (?P<offload>Offloading))", RE2::Latin1},
        {R"(Applied.* (?P<async_tp>Async) Tensor Parallel)", RE2::Latin1},
        {R"(Float8 (?P<fp8>tensorwise|training).* active)", RE2::Latin1},
        {R"(Float8 training active with recipe (?P<fp8>\w+))", RE2::Latin1},
        {R"(Using pipeline schedule (?P<schedule>\w+))", RE2::Latin1},
        {R"(Using pipeline schedule \w+ with (?P<parts>\d+) microbatches)", RE2::Latin1},
        {R"(Using pipeline schedule.* (?P<stages>\d+) stages)", RE2::Latin1}};
    std::string name, value;
    if (const size_t at = line.find("Building device mesh with parallelism");
        at != std::string::npos) {
      StartRun();
      for (line.remove_prefix(at); RE2::FindAndConsume(&line, *kDegree, &name, &value);) {
        run_.torchtitan.Set(name, {value});
      }
    } else if (Finds(line, kOldMesh, &name, &value)) {
      StartRun();
      const std::vector<std::string> axes =
          absl::StrSplit(name, absl::ByAnyChar("', "), absl::SkipEmpty());
      const std::vector<std::string> sizes =
          absl::StrSplit(value, absl::ByAnyChar(", "), absl::SkipEmpty());
      for (size_t i = 0; i < std::min(axes.size(), sizes.size()); ++i) {
        run_.torchtitan.Set(axes[i], {sizes[i]});
      }
    } else if (!run_.torchtitan.empty() && run_.readings.empty()) {
      for (const LazyRE2& pattern : kFacts) {
        if (Finds(line, pattern, &value)) {
          run_.torchtitan.Set(pattern->NamedCapturingGroups().begin()->first, {value});
        }
      }
    }
  }

  void ReadOtherLine(std::string_view line) {
    static const LazyRE2 kPause = {
        R"((?i)saving (?:the |model )?checkpoint|saved checkpoint|validation loss at|validate step|evaluating iter|eval_loss)",
        RE2::Latin1};
    static const LazyRE2 kTotal = {R"(Total train batch size \(.*\) = ([\d,]+))", RE2::Latin1};
    static const LazyRE2 kOwn = {R"(Instantaneous batch size per device = ([\d,]+))", RE2::Latin1};
    static const LazyRE2 kSteps = {R"(Gradient Accumulation steps = ([\d,]+))", RE2::Latin1};
    disturbed_ |= Finds(line, kPause);
    of_trainer_ |=
        absl::StrContains(line, "{'loss': ") || absl::StrContains(line, "'train_runtime'");
    for (const auto& [pattern, name] : {std::pair(&kTotal, "train_batch_size"),
                                        std::pair(&kOwn, "train_micro_batch_size_per_gpu"),
                                        std::pair(&kSteps, "gradient_accumulation_steps")}) {
      if (std::string value; Finds(line, *pattern, &value)) {
        std::erase(value, ',');
        run_.trainer.Set(name, {value});
      }
    }
  }

  std::vector<LoggedRun> runs_;
  LoggedRun run_;
  std::map<int64_t, std::vector<LoggedRun::Reading>> bars_;  // By their number of steps.
  Section section_ = Section::kNone;
  std::string json_;
  int64_t open_braces_ = 0;
  bool disturbed_ = false, of_trainer_ = false;
};

}  // namespace

std::vector<LoggedRun> ParseTrainerLog(std::string_view text) { return LogParser().Parse(text); }

}  // namespace shardwright
