#include "strategy/pipeline/cut_search.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "costmodel/step/timeline.h"

namespace shardwright {
namespace {

// In the solver's units, for evening out the loads and again for the timeline.
constexpr double kWorkBudget = 4e7;
constexpr double kWorkPerBlock = 300;
constexpr double kMostCuts = 64;  // That are all tried.
constexpr int kMostThoroughBlocks = 8, kMostFilledBlocks = 512;
// Stages that give a block, and that take one: those that are tried first, and all.
constexpr size_t kLikeliestStages = 6, kMovingStages = 16;
constexpr int kFillings = 8;
// With no plan that fits, a stage may take this many times its share.
constexpr double kWidestStage = 4;
// A load is an estimate, so a step may be this much shorter.
constexpr double kLoadError = 0.03;
// A move is worth simulating if it adds less to the load than this share of the step's idle time.
constexpr double kIdleShare = 0.5;
constexpr double kTie = 1e-12;

struct Trial {
  std::vector<int> cuts;
  std::vector<int> choices;   // By block.
  std::vector<double> loads;  // By rank: its excess bytes if any has some, or else its load.
  double excess_bytes = kInfinity;
  double load = kInfinity, unevenness = kInfinity;  // The largest, and a sum of squares.
  double seconds = kInfinity;                       // Once it is simulated.

  // By `time`, which is the load or the seconds.
  bool Beats(const Trial& other, double Trial::* time) const {
    if (excess_bytes != other.excess_bytes) return excess_bytes < other.excess_bytes;
    if (this->*time < other.*time * (1 - kTie)) return true;
    return this->*time <= other.*time * (1 + kTie) && unevenness < other.unevenness * (1 - kTie);
  }
};

class CutSearch {
 public:
  CutSearch(const Job& job, const RecomputeOptions& options, const Pipeline& pipeline,
            const StopCheck& should_stop)
      : job_(job),
        options_(options),
        pipeline_(pipeline),
        should_stop_(should_stop),
        count_(static_cast<double>(job.model.micro_batches)),
        effort_(pipeline.ranks == 1 || options.size() <= kMostThoroughBlocks ? Effort::kThorough
                                                                             : Effort::kQuick),
        chooser_(job, options, pipeline),
        before_(options.size() + 1) {
    for (int b = 0; b < options.size(); ++b) before_[b + 1] = before_[b] + options.seconds(b);
  }

  StagePartition Run(const std::vector<int>& start, double cutoff) && {
    const Trial first = Estimate(start);
    Simulate(first);
    if (pipeline_.ranks > 1 && BestSeconds() <= cutoff && !should_stop_()) {
      if (HasFewCuts()) {
        std::vector<int> cuts = {0};
        TryAllCuts(cuts);
      } else {
        Search(first);
      }
    }
    const bool saves = std::ranges::any_of(best_.choices, [](int choice) { return choice > 0; });
    if (effort_ == Effort::kQuick && (saves || best_.excess_bytes > 0) && BestSeconds() <= cutoff) {
      effort_ = Effort::kThorough;
      known_.clear();
      simulated_.clear();
      Simulate(Estimate(best_.cuts));
    }
    return Result();
  }

  StagePartition RunGreedily(const std::vector<int>& cuts) && {
    effort_ = Effort::kQuick;
    Simulate(Estimate(cuts));
    return Result();
  }

 private:
  StagePartition Result() const {
    StagePartition result{{pipeline_}, best_.seconds, best_.excess_bytes, work_};
    result.staging.SetCuts(best_.cuts);
    result.staging.recompute.reserve(options_.size());
    std::vector<BlockOffload> offload(options_.size());
    for (int b = 0; b < options_.size(); ++b) {
      const BlockChoice& choice = options_.choices(b)[best_.choices[b]];
      result.staging.recompute.push_back(choice.level);
      offload[b] = choice.offload;
    }
    result.staging.SetOffload(std::move(offload));
    return result;
  }

  double BestSeconds() const { return best_.excess_bytes == 0 ? best_.seconds : kInfinity; }
  bool Spent() const { return work_ >= last_work_ || should_stop_(); }
  double StageSeconds(const std::vector<int>& cuts, int stage) const {
    return before_[cuts[stage + 1]] - before_[cuts[stage]];
  }
  // What a rank waits for the stages before it, if it starts at that block. Under 1F1B that is
  // their forward and backward passes. The other schedules fill the second wait with weights'
  // gradients.
  double Wait(int block) const {
    return before_[block] / (pipeline_.schedule == Schedule::k1F1B ? 1 : 3);
  }
  // If the rank recomputes and offloads nothing.
  double LeastLoad(const std::vector<int>& cuts, int rank) const {
    double seconds = 0;
    for (int chunk = 0; chunk < pipeline_.chunks; ++chunk) {
      seconds += StageSeconds(cuts, pipeline_.StageAt(rank, chunk));
    }
    return Wait(cuts[rank]) + count_ * seconds;
  }
  bool IsOver(const std::vector<int>& cuts, double load) const {
    for (int rank = 0; rank < pipeline_.ranks; ++rank) {
      if (LeastLoad(cuts, rank) > load * (1 + kTie)) return true;
    }
    return false;
  }

  const RankChoices& ChoicesOf(const std::vector<int>& cuts, int rank) {
    key_.assign({rank});
    for (int chunk = 0; chunk < pipeline_.chunks; ++chunk) {
      const int stage = pipeline_.StageAt(rank, chunk);
      for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) key_.push_back(options_.kind(b));
      key_.push_back(kNone);
    }
    const auto [entry, added] = known_.try_emplace(key_);
    if (added) {
      entry->second = chooser_.Choose(cuts, rank, effort_);
      work_ += kWorkPerBlock * entry->second.work;
    }
    return entry->second;
  }

  Trial Estimate(const std::vector<int>& cuts) {
    Trial trial{cuts, std::vector<int>(options_.size()), std::vector<double>(pipeline_.ranks), 0};
    std::vector<double> excesses(pipeline_.ranks);
    work_ += kWorkPerBlock * options_.size();
    double stages = 0;
    for (int rank = 0; rank < pipeline_.ranks; ++rank) {
      const RankChoices& own = ChoicesOf(cuts, rank);
      excesses[rank] = own.excess_bytes;
      trial.loads[rank] = LeastLoad(cuts, rank) + count_ * own.extra_seconds;
      auto choice = own.choices.begin();
      for (int chunk = 0; chunk < pipeline_.chunks; ++chunk) {
        const int stage = pipeline_.StageAt(rank, chunk);
        for (int b = cuts[stage]; b < cuts[stage + 1]; ++b) trial.choices[b] = *choice++;
        stages += std::pow(count_ * StageSeconds(cuts, stage), 2);
      }
    }
    trial.excess_bytes = std::ranges::max(excesses);
    if (trial.excess_bytes > 0) trial.loads = std::move(excesses);
    trial.load = std::ranges::max(trial.loads);
    trial.unevenness = std::inner_product(trial.loads.begin(), trial.loads.end(),
                                          trial.loads.begin(), trial.excess_bytes > 0 ? 0 : stages);
    return trial;
  }

  // Returns whether it is the best so far.
  bool Simulate(Trial trial) {
    if (trial.excess_bytes > best_.excess_bytes || !simulated_.insert(trial.cuts).second) {
      return false;
    }
    if (trial.excess_bytes == 0) {
      std::vector<const BlockTrace*> traces(options_.size());
      for (int b = 0; b < options_.size(); ++b) traces[b] = options_.TraceOf(b, trial.choices[b]);
      const Timeline timeline(TaskGraph(job_, traces, pipeline_, trial.cuts));
      work_ += 4 * kWorkPerBlock * options_.size();
      if (timeline.LeastSeconds() > BestSeconds() * (1 + kTie)) return false;
      work_ += timeline.work();
      trial.seconds = timeline.Seconds();
    }
    if (!best_.cuts.empty() && !trial.Beats(best_, &Trial::seconds)) return false;
    best_ = std::move(trial);
    return true;
  }

  bool HasFewCuts() const {
    const int gaps = options_.size() - 1;
    const int chosen = std::min(pipeline_.stages() - 1, gaps - (pipeline_.stages() - 1));
    double ways = 1;
    for (int i = 0; i < chosen && ways <= kMostCuts; ++i) ways = ways * (gaps - i) / (i + 1);
    return ways <= kMostCuts;
  }

  void TryAllCuts(std::vector<int>& cuts) {
    const int left = pipeline_.stages() - static_cast<int>(cuts.size());  // After the next stage.
    if (left < 0) {
      if (!IsOver(cuts, BestSeconds() * (1 + kLoadError))) Simulate(Estimate(cuts));
      return;
    }
    const int last = options_.size() - left;
    for (int end = left == 0 ? last : cuts.back() + 1; end <= last && !should_stop_(); ++end) {
      cuts.push_back(end);
      TryAllCuts(cuts);
      cuts.pop_back();
    }
  }

  void Search(const Trial& first) {
    const Trial equal = Estimate(CutsOfEqualTime());
    const Trial balanced = Balanced(equal);
    const Trial other = Balanced(Filled(balanced).value_or(first));
    last_work_ = work_ + kWorkBudget;
    for (const Trial* trial : {&balanced, &other, &equal}) {
      if (!should_stop_()) Simulate(*trial);
    }
    if (pipeline_.chunks > 1 && !should_stop_()) TryRuns(equal.cuts);
    while (Climb()) {
    }
  }

  // The ranks move in step, so stages of one length had better follow each other. Those between the
  // first and the last are sorted by length, and the short ones are shared between the two ends.
  void TryRuns(const std::vector<int>& cuts) {
    std::vector<int> sizes(cuts.size());
    std::adjacent_difference(cuts.begin(), cuts.end(), sizes.begin());
    const auto first = sizes.begin() + 2, last = sizes.end() - 1;
    std::sort(first, last);
    const auto quarter = (std::upper_bound(first, last, *first) - first + 3) / 4;
    for (int turn = 0; turn < 3; ++turn) {
      std::vector<int> other(cuts.size());
      std::partial_sum(sizes.begin(), sizes.end(), other.begin());
      if (!IsOver(other, BestSeconds())) Simulate(Estimate(other));
      std::rotate(first, first + quarter, last);
    }
  }

  // Each stage takes its share of what is left, as nearly as whole blocks allow. The last stage
  // comes first, since its head may be worth several layers.
  std::vector<int> CutsOfEqualTime() const {
    std::vector<int> cuts(pipeline_.stages() + 1);
    cuts.back() = options_.size();
    for (int stage = pipeline_.stages() - 1; stage > 0; --stage) {
      const double wanted = before_[cuts[stage + 1]] * stage / (stage + 1);
      auto cut = std::ranges::lower_bound(before_, wanted);
      if (cut != before_.begin() && wanted - *(cut - 1) < *cut - wanted) --cut;
      cuts[stage] = std::clamp(static_cast<int>(cut - before_.begin()), stage, cuts[stage + 1] - 1);
    }
    return cuts;
  }

  // With one stage to a rank: each takes all the blocks that fit and keep its load within `most`.
  std::optional<std::vector<int>> Fill(double most) {
    const int stages = pipeline_.stages();
    std::vector<int> cuts(stages + 1);
    cuts.back() = options_.size();
    for (int stage = 0; stage < stages; ++stage) {
      const auto within = [&](int end) {
        std::iota(cuts.begin() + stage + 1, cuts.end() - 1, end);
        const double least = LeastLoad(cuts, stage);
        if (least > most) return false;
        const RankChoices& own = ChoicesOf(cuts, stage);
        return own.excess_bytes == 0 && least + count_ * own.extra_seconds <= most;
      };
      int high = options_.size() - (stages - 1 - stage);
      int low = stage + 1 == stages ? high : cuts[stage] + 1;
      if (!within(low)) return std::nullopt;
      while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (within(middle)) {
          low = middle;
        } else {
          high = middle - 1;
        }
      }
      cuts[stage + 1] = low;
    }
    return cuts;
  }

  // Cuts with less load than `known`, by bisection. Moves of single blocks may miss those where the
  // blocks differ much.
  std::optional<Trial> Filled(const Trial& known) {
    if (pipeline_.chunks > 1 || options_.size() > kMostFilledBlocks) return std::nullopt;
    double low = count_ * before_.back() / pipeline_.stages();
    double high = known.load * (1 - kTie);
    if (known.excess_bytes > 0) {
      double longest = 0;
      for (int b = 0; b < options_.size(); ++b) longest = std::max(longest, options_.seconds(b));
      high = kWidestStage * (low + count_ * longest) + before_.back();
    }
    std::optional<Trial> best;
    for (int round = 0; round < kFillings && !should_stop_(); ++round) {
      const double most = round == 0 ? high : (low + high) / 2;
      if (const std::optional<std::vector<int>> cuts = Fill(most)) {
        high = best.emplace(Estimate(*cuts)).load;
      } else if (round == 0) {
        break;
      } else {
        low = most;
      }
    }
    return best;
  }

  // Takes a block from one stage and gives one to another, the most promising first. The cuts
  // between them move along.
  std::vector<std::pair<int, int>> ListMoves(const Trial& trial) const {
    const std::vector<int>& cuts = trial.cuts;
    std::vector<int> takers(pipeline_.stages());
    std::iota(takers.begin(), takers.end(), 0);
    // Of equally idle stages the later ones have more memory to spare.
    std::ranges::sort(takers, {}, [&](int stage) {
      const double own = count_ * StageSeconds(cuts, stage);
      return std::pair(trial.loads[pipeline_.RankOf(stage)] + own, -stage);
    });
    std::vector<int> givers;
    for (auto stage = takers.rbegin(); stage != takers.rend() && givers.size() < kMovingStages;
         ++stage) {
      if (cuts[*stage + 1] - cuts[*stage] > 1) givers.push_back(*stage);
    }
    std::vector<std::pair<int, int>> moves;
    const auto add = [&](int from, int to) {
      if (to != from && to >= 0 && to < pipeline_.stages()) moves.emplace_back(from, to);
    };
    // A rank's last stage has the fewest micro-batches in flight, and a move to it changes no load.
    for (size_t i = 0; pipeline_.chunks > 1 && i < givers.size(); ++i) {
      const int rank = pipeline_.RankOf(givers[i]);
      const bool saves = trial.loads[rank] > (trial.excess_bytes > 0 ? 0 : LeastLoad(cuts, rank));
      if (saves) add(givers[i], pipeline_.StageAt(rank, pipeline_.chunks - 1));
    }
    for (const size_t most : {kLikeliestStages, kMovingStages}) {
      const size_t least = most == kLikeliestStages ? 0 : kLikeliestStages;
      for (size_t sum = 0; sum < 2 * most; ++sum) {
        for (size_t i = 0; i <= sum && i < givers.size(); ++i) {
          const size_t later = std::max(i, sum - i);
          if (later >= least && later < most && sum - i < takers.size()) {
            add(givers[i], takers[sum - i]);
          }
        }
      }
      for (size_t i = least; i < std::min(most, givers.size()); ++i) {
        const int from = givers[i];
        const auto beside = [&](int to) { return pipeline_.RankOf(to) == pipeline_.RankOf(from); };
        for (const int to : {from - 1, from + 1, *std::ranges::find_if(takers, beside)}) {
          add(from, to);
        }
      }
    }
    return moves;
  }

  static std::vector<int> Moved(std::vector<int> cuts, std::pair<int, int> move) {
    const auto [from, to] = move;
    for (int s = std::min(from, to) + 1; s <= std::max(from, to); ++s) {
      cuts[s] += from < to ? -1 : 1;
    }
    return cuts;
  }

  Trial Balanced(Trial trial) {
    last_work_ = work_ + kWorkBudget / (trial.excess_bytes > 0 ? 1 : 2);
    for (bool moved = true; std::exchange(moved, false);) {
      for (const auto& move : ListMoves(trial)) {
        if (Spent()) return trial;
        const std::vector<int> cuts = Moved(trial.cuts, move);
        if (trial.excess_bytes == 0 && IsOver(cuts, trial.load)) continue;
        Trial other = Estimate(cuts);
        if (!other.Beats(trial, &Trial::load)) continue;
        trial = std::move(other);
        moved = true;
        break;
      }
    }
    return trial;
  }

  bool Climb() {
    if (best_.excess_bytes > 0) return false;
    const double most = best_.load + kIdleShare * std::max(best_.seconds - best_.load, 0.0);
    for (const auto& move : ListMoves(best_)) {
      if (Spent()) return false;
      const std::vector<int> cuts = Moved(best_.cuts, move);
      if (simulated_.contains(cuts) || IsOver(cuts, most)) continue;
      Trial trial = Estimate(cuts);
      if (trial.load <= most * (1 + kTie) && Simulate(std::move(trial))) return true;
    }
    return false;
  }

  const Job& job_;
  const RecomputeOptions& options_;
  Pipeline pipeline_;
  const StopCheck& should_stop_;
  double count_;  // Of micro-batches.
  Effort effort_;
  RankChooser chooser_;
  std::vector<double> before_;  // The seconds of the blocks before each, for one micro-batch.
  std::vector<int> key_;
  absl::node_hash_map<std::vector<int>, RankChoices> known_;  // By rank and kinds of block.
  absl::flat_hash_set<std::vector<int>> simulated_;
  Trial best_;
  double work_ = 0, last_work_ = 0;
};

}  // namespace

StagePartition PartitionStages(const Job& job, const RecomputeOptions& options,
                               const Staging& start, const StopCheck& should_stop, double cutoff) {
  return CutSearch(job, options, start.pipeline, should_stop).Run(start.Cuts(), cutoff);
}

StagePartition ChooseGreedily(const Job& job, const RecomputeOptions& options,
                              const Staging& start) {
  const StopCheck never = NeverStop;
  return CutSearch(job, options, start.pipeline, never).RunGreedily(start.Cuts());
}

}  // namespace shardwright
