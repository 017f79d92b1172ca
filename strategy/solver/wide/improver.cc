#include "strategy/solver/wide/improver.h"

#include <algorithm>
#include <bit>
#include <cstdio>

#include "strategy/solver/wide/knob.h"
#include "strategy/solver/wide/repair.h"
#include "strategy/solver/wide/work.h"

namespace shardwright::solver {
namespace {

constexpr double kLastStiffness = 1000;

double Between(double first, double last, double progress) {
  return first * std::pow(last / first, progress);
}

}  // namespace

Improver::Improver(const Network& network, const Field& field, const Prices& prices, bool soft,
                   uint64_t seed)
    : network_(network), field_(field), soft_(KNOB(soft, -1) < 0 ? soft : KNOB(soft, -1)), random_(seed), relaxation_(field, prices) {}

void Improver::Begin(Stage stage) {
  if (KNOB(trace, 0) && walker_) fprintf(stderr, "  [%d] epoch %d stage %d ends: steps %d work %.2f cost %.6g pen %.6g K %d w0 %.2f\n", soft_, epoch_, stage_, steps_, stage_work_/1e10, walker_->cost() + (double)network_.constant, walker_->penalised_cost() + (double)network_.constant, walker_->ledger().size(), first_stiffness_);
  stage_ = stage;
  steps_ = 0;
  stage_work_ = 0;
  failures_ = 0;
}

void Improver::Cool(Standing& standing) {
  const int count = static_cast<int>(std::clamp(KNOB(coolwork, 2e10) / (2 * field_.sweep_work), 100.0, KNOB(cool, 600)));
  const bool last = steps_ + 1 == count;
  unit_ = std::max(unit_, 1e-12 * field_.ceiling / field_.size());
  relaxation_.Iterate(unit_ * Between(KNOB(t0, 1), KNOB(t1, 0.002), 1.0 * steps_ / count), soft_);
  if (last || std::has_single_bit(steps_ + 1U) || steps_ % 128 == 127) {
    const double bound = relaxation_.Certify().bound;
    standing.Raise(network_.constant + RoundUp(bound));
    unit_ = std::max(unit_, bound / field_.size());
    std::vector<int> values = relaxation_.Decode();
    standing.Offer(network_, values);
    if ((steps_ >= 15 || last) && Repair(field_, values, work_)) standing.Offer(network_, values);
  }
  work_ += relaxation_.TakeWork();
  if (!last) return;
  guide_.emplace(field_, relaxation_.messages());
  BeginEpoch(standing);
}

void Improver::Round() {
  const int count = static_cast<int>(std::clamp(KNOB(roundwork, 2e10) / (2 * field_.sweep_work), 30.0, KNOB(round, 400)));
  const double temperature = KNOB(tr, 0.006) * unit_;
  rounding_->Reinforce(Between(KNOB(r0, 0.1), KNOB(r1, 6), 1.0 * steps_ / count), KNOB(rcap, 3) * temperature);
  rounding_->Iterate(temperature, KNOB(rsoft, -1) < 0 ? soft_ : KNOB(rsoft, -1));
  work_ += rounding_->TakeWork();
  if (steps_ + 1 < count) return;
  walker_.emplace(field_, relaxation_, rounding_->Decode());
  Begin(kStiffen);
}

double Improver::MakeMove(const Standing& standing) {
  if (steps_ == 0 || survey_work_ > 60 * kWorkPerScalar * 8 * field_.arcs.size()) {
    survey_work_ = 0;
    guide_->Survey(*walker_);
    walker_->CheckAllSteps();
  }
  const int size = static_cast<int>(random_.LogUniform(KNOB(size0, 20), KNOB(size1, 600)));
  const double max_entries = random_.LogUniform(KNOB(cap0, 125), KNOB(cap1, 4000));
  Region region;
  if (!pool_.empty() && random_.Chance(stage_ == kFuse ? KNOB(pfuse, 0.5) : KNOB(ppool, 0.2))) {
    std::vector<const std::vector<int>*> others;
    if (stage_ == kFuse) others.push_back(&pool_.back());
    for (int i = static_cast<int>(random_.LogUniform(1, 8)) - others.size(); i > 0; --i) {
      others.push_back(&pool_[random_.Below(pool_.size())]);
    }
    region = guide_->ByExample(*walker_, others, size * KNOB(fusex, 3), random_);
  } else {
    region = guide_->ByBelief(*walker_, size, static_cast<int>(random_.LogUniform(KNOB(k0, 2), KNOB(k1, 30))), random_);
  }
  const double gain = walker_->Move(region, max_entries, random_);
  const double work = guide_->TakeWork() + walker_->TakeWork();
  work_ += work;
  survey_work_ += work;
  failures_ = gain > 0 ? 0 : failures_ + 1;
  return gain;
}

void Improver::Record(Standing& standing) {
  if (walker_->cost() < static_cast<double>(standing.cost - network_.constant) &&
      std::ranges::all_of(walker_->excess(), [](double over) { return over <= 0; }) &&
      walker_->CheckAllSteps()) {
    standing.Offer(network_, walker_->values());
    work_ += 6 * kWorkPerScalar * static_cast<double>(field_.arcs.size());
  }
}

void Improver::Stiffen(Standing& standing) {
  const double progress = stage_work_ / budget_;
  // Most of the time goes where the penalty is still soft enough to trade memory between regions.
  const double mid = KNOB(wmid, 4);
  const double share = KNOB(wshare, 0.8);
  walker_->SetStiffness(progress < share ? Between(first_stiffness_, mid, progress / share)
                                         : Between(mid, kLastStiffness, (progress - share) / (1 - share)));
  if (MakeMove(standing) > 0 || steps_ == 0) Record(standing);
  if (failures_ >= KNOB(fails, 15)) {
    failures_ = 0;
    stage_work_ += budget_ * KNOB(skip, 0.1);
  }
  if (progress < 1) return;
  Begin(kFuse);
  if (pool_.size() >= KNOB(pool, 12)) pool_.erase(pool_.begin() + random_.Below(pool_.size()));
  pool_.push_back(walker_->values());
  if (standing.best && *standing.best != pool_.back()) {
    const double own = walker_->penalised_cost();
    if (own > static_cast<double>(standing.cost - network_.constant)) walker_->JumpTo(*standing.best);
    else pool_.push_back(*standing.best);
  }
}

void Improver::Fuse(Standing& standing) {
  if (MakeMove(standing) > 0) Record(standing);
  if (stage_work_ < budget_ * KNOB(fuse, 0.2) && failures_ < KNOB(fails, 15)) return;
  ++epoch_;
  BeginEpoch(standing);
}

void Improver::BeginEpoch(const Standing& standing) {
  budget_ = std::min(KNOB(budget, 6e10), KNOB(pervar, 2e7) * field_.size());
  if (epoch_ > 0 && standing.best && !random_.Chance(KNOB(pfresh, 0.3))) {
    Begin(kStiffen);
    budget_ *= KNOB(again, 0.5);
    first_stiffness_ = random_.LogUniform(KNOB(w0a, 0.1), KNOB(w0b, 2));
    walker_.emplace(field_, relaxation_, *standing.best);
    return;
  }
  Begin(kRound);
  first_stiffness_ = KNOB(w0, 0.1);
  rounding_.emplace(relaxation_);
  if (epoch_ > 0) rounding_->Perturb(unit_ * random_.LogUniform(KNOB(pert0, 0.003), KNOB(pert1, 0.3)), random_);
}

double Improver::Step(Standing& standing) {
  const Stage stage = stage_;
  const int epoch = epoch_;
  work_ = 0;
  switch (stage) {
    case kCool:
      Cool(standing);
      break;
    case kRound:
      Round();
      break;
    case kStiffen:
      Stiffen(standing);
      break;
    case kFuse:
      Fuse(standing);
      break;
  }
  if (stage_ == stage && epoch_ == epoch) {
    ++steps_;
    stage_work_ += work_;
  }
  return work_;
}

}  // namespace shardwright::solver
