#include "strategy/solver/wide/search.h"

#include <algorithm>
#include <deque>

#include "strategy/solver/wide/improver.h"
#include "strategy/solver/wide/prover.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// A turn is this share of the work so far, within these limits.
constexpr double kTurnShare = 0.05;
constexpr double kShortestTurn = 1e-4 * kWorkPerSecond;
constexpr double kLongestTurn = 0.2 * kWorkPerSecond;

// The prover takes one worker's turns while doubling its work closes this share of the gap, and
// otherwise only a few of them.
constexpr double kWorthwhileShare = 0.03;
constexpr double kIdleProverShare = 0.05;
constexpr double kTrialWork = 0.5 * kWorkPerSecond;  // It is not judged before this.

constexpr int kPatience = 3;  // In epochs.

class Search {
 public:
  Search(Reduced reduced, Exact cutoff, const SearchOptions& options, ThreadPool& pool)
      : reduced_(std::move(reduced)),
        cutoff_(cutoff),
        options_(options),
        pool_(pool),
        standing_{.cost = std::min(cutoff, CostCeiling(network_)), .bound = network_.constant},
        field_(network_, standing_.cost) {
    Dice seeds(options.seed);
    for (int i = 0; i < std::max(options.workers, 2); ++i) {
      improvers_.emplace_back(network_, field_, i % 2 == 1, seeds.Below(1U << 31));
    }
    if (!options.improve) {
      prover_.emplace(network_, options.reductions, Prices(), options.should_stop);
    }
  }

  SearchState Run(double work_so_far) && {
    work_ = work_so_far;
    if (network_.variables.empty()) {
      standing_.Offer(network_, {});
      standing_.Raise(kNever);
    }
    std::vector<double> debts(improvers_.size());  // Work done beyond the turns so far.
    while (!Closed(standing_) && !Spent()) {
      const double turn =
          std::clamp(kTurnShare * (work_ - work_so_far) / static_cast<double>(debts.size()),
                     kShortestTurn, kLongestTurn);
      const bool prove = ProverHasTurn();
      std::vector<Standing> standings(debts.size(), standing_);
      std::vector<double> done(debts.size());
      pool_.ParallelFor(static_cast<int>(debts.size()), [&](int i) {
        const bool proving = prove && i == 1;
        if (prove && !proving && !options_.improve) return;
        while (debts[i] + done[i] < turn && !Closed(standings[i]) && !options_.should_stop() &&
               (!proving || prover_->able())) {
          done[i] += proving ? prover_->Step(standings[i]) : improvers_[i].Step(standings[i]);
        }
      });
      const Standing before = standing_;
      for (size_t i = 0; i < debts.size(); ++i) {
        standing_.Merge(standings[i]);
        debts[i] = std::max(debts[i] + done[i] - turn, 0.0);
        work_ += done[i];
      }
      if (prove) NoteProof(done[1], standings[1].bound - before.bound);
      if (standing_.cost < before.cost || standing_.bound > before.bound) {
        options_.on_progress(State());
      }
    }
    return State();
  }

 private:
  bool Closed(const Standing& standing) const {
    const bool real_cost = standing.best != nullptr || standing.cost == cutoff_;
    return WithinGap(standing.cost, standing.bound, real_cost ? options_.gap : 0);
  }

  bool Spent() const {
    return work_ >= options_.work_budget || options_.should_stop() ||
           (!options_.patient && standing_.best == nullptr && improvers_[0].epochs() >= kPatience);
  }

  bool ProverHasTurn() {
    if (!prover_ && improvers_[1].epochs() > 0) {
      prover_.emplace(network_, options_.reductions, improvers_[1].prices(), options_.should_stop);
    }
    if (!prover_ || !prover_->able()) return false;
    return !options_.improve || worthwhile_ || proof_work_ < kIdleProverShare * work_;
  }

  void NoteProof(double work, Exact gain) {
    proof_work_ += work;
    proof_gain_ += static_cast<double>(gain);
    if (proof_work_ < 2 * judged_work_) return;
    worthwhile_ =
        proof_work_ < kTrialWork ||
        proof_gain_ >= kWorthwhileShare * static_cast<double>(standing_.cost - standing_.bound);
    judged_work_ = proof_work_;
    proof_gain_ = 0;
  }

  SearchState State() const {
    if (standing_.best == nullptr) {
      // Below the ceiling there may be nothing, and then there is nothing below the cutoff.
      return {.cost = cutoff_,
              .bound = standing_.bound < standing_.cost ? standing_.bound : cutoff_,
              .work = work_};
    }
    return {reduced_.Lift(*standing_.best), standing_.cost, standing_.bound, work_};
  }

  Reduced reduced_;
  const Network& network_ = reduced_.network;
  Exact cutoff_;
  const SearchOptions& options_;
  ThreadPool& pool_;
  Standing standing_;
  Field field_;
  std::deque<Improver> improvers_;
  std::optional<Prover> prover_;
  double work_ = 0;

  double proof_work_ = 0, judged_work_ = 0, proof_gain_ = 0;
  bool worthwhile_ = true;
};

}  // namespace

bool WithinGap(Exact cost, Exact bound, double gap) {
  return bound >= cost ||
         static_cast<double>(cost - bound) <= gap * std::abs(static_cast<double>(cost));
}

SearchState SearchNetwork(Network network, Exact cutoff, const SearchOptions& options,
                          ThreadPool& pool) {
  const double work = kWorkPerReducedEntry * network.EntryCount();
  std::optional<Reduced> reduced =
      Reduce(std::move(network), cutoff, options.reductions, options.should_stop);
  if (!reduced) return {.cost = cutoff, .bound = cutoff, .work = work};
  return Search(*std::move(reduced), cutoff, options, pool).Run(work);
}

}  // namespace shardwright::solver
