#include "strategy/solver/wide/improver.h"

#include <glog/logging.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "strategy/solver/wide/repair.h"
#include "strategy/solver/wide/split.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

// From `first` to `last` by equal ratios.
struct Range {
  double At(double progress) const {
    return first * std::pow(last / first, std::min(progress, 1.0));
  }
  double Draw(Dice& dice) const { return dice.LogUniform(first, last); }

  double first, last;
};

// A stage of message passing: as many iterations as its work allows, within a range.
struct Passes {
  int On(const Field& field) const {
    return static_cast<int>(std::clamp(work / (2 * field.sweep_work), least, most));
  }

  double work, least, most;
};

// Temperatures and noise are in units of a variable's share of the bound.
constexpr Passes kCooling = {6 * kWorkPerSecond, 100, 600};
constexpr Range kTemperature = {1, 0.002};
constexpr int kFirstRepair = 15;  // The iteration by which the prices are of use.
constexpr int kCertifyEvery = 128;
// Each time the epochs have grown this many times, the relaxation is cooled again, more slowly.
constexpr int kRecoolingRatio = 8;

// A dive takes a few decisions, and lets the prices settle on them. It goes against the best
// solution in some share of them.
constexpr double kDiveChance = 0.65;
constexpr Passes kDiving = {2 * kWorkPerSecond, 32, 400};
constexpr int kDiveDecisions = 6;
constexpr double kDivingTemperature = 0.03;
constexpr Range kDissent = {0.2, 0.6};

constexpr Passes kRounding = {2 * kWorkPerSecond, 30, 400};
constexpr double kRoundingTemperature = 3 * kTemperature.last;
constexpr Range kReinforcement = {0.1, 6};
constexpr Range kNoise = {0.003, 0.3};

// Stiffening gets more work each epoch, until that is this much for each variable.
constexpr double kFirstStiffeningWork = 2 * kWorkPerSecond;
constexpr double kStiffeningGrowth = 1.25;
constexpr double kWorkPerVariable = 2e7;
// Most of it goes where the penalty is still soft enough to trade memory between regions.
constexpr double kSoftShare = 0.8;
constexpr Range kStartingStiffness = {0.1, 2};
constexpr Range kHardening = {4, 1000};
// So many failures in a row skip this share of the stage.
constexpr int kMaxFailures = 15;
constexpr double kSkippedShare = 0.1;
constexpr double kFusingShare = 0.2;
constexpr double kNewRoundingChance = 0.75;

constexpr Range kRegionSize = {20, 600};
constexpr Range kCandidates = {2, 16};
constexpr Range kTableEntries = {125, 2000};
constexpr size_t kPoolSize = 12;
constexpr Range kExamples = {1, 8};
constexpr int kExampleSizeFactor = 3;  // Such regions have few candidates.
constexpr double kExampleChance = 0.2;
constexpr double kFusingExampleChance = 0.5;
constexpr double kWorkPerArcBetweenSurveys = 500 * kWorkPerScalar;

}  // namespace

Improver::Improver(const Network& network, const Field& field, bool soft, uint64_t seed)
    : network_(network),
      field_(field),
      soft_(soft),
      dice_(seed),
      relaxation_(field, {}),
      next_cooling_(kRecoolingRatio),
      unit_(1e-12 * field.ceiling / std::max(field.size(), 1)) {}

void Improver::OfferRepaired(std::vector<int> values, Standing& standing) {
  if (Repair(field_, values, work_)) standing.Offer(network_, values);
}

Improver::Stage Improver::Cool(Standing& standing) {
  const int count = kCooling.On(field_) * (1 + std::bit_width(static_cast<unsigned>(epoch_)));
  const bool last = steps_ + 1 == count;
  relaxation_.Iterate(unit_ * kTemperature.At(1.0 * steps_ / count), soft_);
  if (last || std::has_single_bit(steps_ + 1U) || (steps_ + 1) % kCertifyEvery == 0) {
    const double bound = relaxation_.Certify().bound;
    standing.Raise(network_.constant + RoundUp(bound));
    unit_ = std::max(unit_, bound / field_.size());
    std::vector<int> values = relaxation_.Decode();
    standing.Offer(network_, values);
    if (steps_ >= kFirstRepair && epoch_ == 0) OfferRepaired(std::move(values), standing);
  }
  work_ += relaxation_.TakeWork();
  if (!last) return kCool;
  guide_.emplace(field_, relaxation_.messages());
  return BeginEpoch(standing);
}

Improver::Stage Improver::BeginEpoch(const Standing& standing) {
  budget_ = std::min(kFirstStiffeningWork * std::pow(kStiffeningGrowth, epoch_),
                     kWorkPerVariable * field_.size() / (epoch_ == 0 ? 2 : 1));
  if (epoch_ > 0 && standing.best && !dice_.Chance(kNewRoundingChance)) {
    budget_ /= 2;
    first_stiffness_ = kStartingStiffness.Draw(dice_);
    walker_.emplace(field_, relaxation_, *standing.best);
    return kStiffen;
  }
  first_stiffness_ = kStartingStiffness.first;
  rounding_.emplace(relaxation_);
  return epoch_ > 0 && dice_.Chance(kDiveChance) ? kDive : kRound;
}

Improver::Stage Improver::Dive(const Standing& standing) {
  const int count = kDiving.On(field_);
  const int spacing = count / (kDiveDecisions + 2);
  const double temperature = kDivingTemperature * unit_;
  if (steps_ == 0) {
    dissent_ = kDissent.Draw(dice_);
    open_.resize(field_.size());
    for (int v = 0; v < field_.size(); ++v) {
      open_[v].resize(field_.variables[v].size);
      std::iota(open_[v].begin(), open_[v].end(), 0);
    }
  }
  rounding_->Iterate(temperature, /*soft=*/true);
  if ((steps_ + 1) % spacing == 0 && steps_ < kDiveDecisions * spacing) {
    const auto [variable, sides] = ChooseSplit(field_, *rounding_, temperature, open_);
    const bool followed = standing.best == nullptr ||
                          std::ranges::binary_search(sides[1], (*standing.best)[variable]);
    const int kept = followed != dice_.Chance(dissent_) ? 1 : 0;
    for (const int value : sides[1 - kept]) rounding_->Ban(variable, value);
    if (!sides[kept].empty()) open_[variable] = sides[kept];
    work_ += 2 * kWorkPerScalar * static_cast<double>(field_.message_floats);
  }
  work_ += rounding_->TakeWork();
  return steps_ + 1 < count ? kDive : kRound;
}

Improver::Stage Improver::Round() {
  const int count = kRounding.On(field_);
  const double temperature = kRoundingTemperature * unit_;
  if (steps_ == 0) {
    // The walker takes the prices before reinforcement distorts them.
    walker_.emplace(field_, *rounding_, rounding_->Decode());
    rounding_->Perturb(unit_ * kNoise.Draw(dice_), dice_);
  }
  rounding_->Reinforce(kReinforcement.At(1.0 * steps_ / count), 3 * temperature);
  rounding_->Iterate(temperature, soft_);
  work_ += rounding_->TakeWork();
  if (steps_ + 1 < count) return kRound;
  walker_->JumpTo(rounding_->Decode());
  rounding_.reset();
  return kStiffen;
}

void Improver::Move(Standing& standing) {
  const auto arcs = static_cast<double>(field_.arcs.size());
  if (steps_ == 0 || work_since_survey_ > kWorkPerArcBetweenSurveys * arcs) {
    work_since_survey_ = 0;
    guide_->Survey(*walker_);
    walker_->CheckAllSteps();
  }
  const auto size = static_cast<int>(kRegionSize.Draw(dice_));
  Region region;
  if (!pool_.empty() && dice_.Chance(stage_ == kFuse ? kFusingExampleChance : kExampleChance)) {
    std::vector<const std::vector<int>*> examples(static_cast<size_t>(kExamples.Draw(dice_)));
    for (const auto*& example : examples) example = &pool_[dice_.Below(pool_.size())];
    if (stage_ == kFuse) examples[0] = &pool_.back();
    region = guide_->ByExample(*walker_, examples, size * kExampleSizeFactor, dice_);
  } else {
    region = guide_->ByBelief(*walker_, size, static_cast<int>(kCandidates.Draw(dice_)), dice_);
  }
  const bool gained = walker_->Move(region, kTableEntries.Draw(dice_), dice_) > 0;
  failures_ = gained ? 0 : failures_ + 1;
  if ((gained || steps_ == 0) && walker_->FitsWatchedSteps() &&
      walker_->cost() < static_cast<double>(standing.cost - network_.constant) &&
      walker_->CheckAllSteps()) {
    standing.Offer(network_, walker_->values());
    work_ += 6 * kWorkPerScalar * arcs;
  }
  work_ += guide_->TakeWork() + walker_->TakeWork();
  work_since_survey_ += work_;
}

void Improver::Remember(const std::vector<int>& values) {
  std::erase(pool_, values);
  if (pool_.size() == kPoolSize) pool_.erase(pool_.begin() + dice_.Below(pool_.size()));
  pool_.push_back(values);
}

Improver::Stage Improver::Stiffen(Standing& standing) {
  const double progress = stage_work_ / budget_;
  if (progress < kSoftShare) walker_->NudgePrices();
  walker_->SetStiffness(progress < kSoftShare
                            ? Range{first_stiffness_, kHardening.first}.At(progress / kSoftShare)
                            : kHardening.At((progress - kSoftShare) / (1 - kSoftShare)));
  Move(standing);
  if (failures_ >= kMaxFailures) {
    failures_ = 0;
    stage_work_ += budget_ * kSkippedShare;
  }
  if (progress < 1) return kStiffen;
  if (!walker_->CheckAllSteps()) {
    if (progress < 2) return kStiffen;
    OfferRepaired(walker_->values(), standing);
  }
  // Fusing starts from the better of the two, with the other last in the pool.
  Remember(walker_->values());
  if (standing.best == nullptr) return kFuse;
  if (walker_->penalised_cost() > static_cast<double>(standing.cost - network_.constant)) {
    walker_->JumpTo(*standing.best);
  } else if (rival_ != nullptr) {
    Remember(*rival_);
  }
  return kFuse;
}

Improver::Stage Improver::Fuse(Standing& standing) {
  Move(standing);
  if (stage_work_ < budget_ * kFusingShare && failures_ < kMaxFailures) return kFuse;
  rival_ = standing.best;
  if (++epoch_ < next_cooling_) return BeginEpoch(standing);
  next_cooling_ *= kRecoolingRatio;
  return kCool;
}

double Improver::Step(Standing& standing) {
  work_ = 0;
  Stage next = stage_;
  switch (stage_) {
    case kCool:
      next = Cool(standing);
      break;
    case kDive:
      next = Dive(standing);
      break;
    case kRound:
      next = Round();
      break;
    case kStiffen:
      next = Stiffen(standing);
      break;
    case kFuse:
      next = Fuse(standing);
      break;
  }
  ++steps_;
  stage_work_ += work_;
  if (stage_ == kStiffen && next != kStiffen) {
    VLOG(1) << (soft_ ? "soft" : "hard") << " improver, epoch " << epoch_ << ": " << steps_
            << " moves, watching " << walker_->ledger().size() << " time steps";
  }
  if (std::exchange(stage_, next) != next) {
    steps_ = failures_ = 0;
    stage_work_ = 0;
  }
  return work_;
}

}  // namespace shardwright::solver
