#include "strategy/intra_op/resharding_terms.h"

#include "costmodel/step/module_storage.h"

namespace shardwright {

using solver::Option;
using solver::TableId;

class LinkTerms::Writer {
 public:
  Writer(const LinkTerms& terms, const Value& value, int link, absl::Span<const Use> uses,
         bool first)
      : model_(terms.model_),
        surrogate_(terms.surrogate_),
        tables_(terms.tables_),
        link_(link),
        readers_(surrogate_.ReadersOf(value, uses)),
        is_parameter_(model_.tensor(value).role == Role::kParameter),
        // Whether the value's buffer outlives these readers whatever they do.
        retained_(!first || value.producer == kNone ||
                  model_.rule(value.producer).output(value.result).saved),
        background_(is_parameter_ && first && terms.job_.execution().overlap.dp),
        apart_(model_.graph.plain_parameters || RunsAsModule(terms.job_)),
        spec_{.rerun = readers_.inner} {
    spec_.stays =
        value.producer != kNone && model_.rule(value.producer).output(value.result).chunked;
    if (!is_parameter_ || !first) return;
    const bool free = value.gradient && terms.space_.pins.OnParameter(value.tensor).empty();
    spec_.parameter = true;
    spec_.accumulates = readers_.gradients > 0 && model_.micro_batches > 1;
    spec_.widening = SumWidening(terms.job_, model_.tensor(value).type.dtype);
    spec_.once_weight = surrogate_.once_weight();
    spec_.windows = surrogate_.OverlapWindowsAt(readers_.all.first);
    if (free || (model_.tensor(value).weight() && !value.gradient)) {
      spec_.zero = terms.space_.fixed.zero;
    }
    spec_.must_shard = free && spec_.zero > 0 && Elements(model_.tensor(value).type.shape) > 1;
    if (free) spec_.replicate = terms.space_.fixed.replicate;
    lasts_ = free && spec_.zero != 0 && spec_.zero != 3 &&
             terms.space_.pins.framework() == TargetFramework::kAny;
  }

  bool saves() const { return readers_.saves; }
  bool lasts() const { return lasts_; }

  Option Keep() const {
    Option option = Passing(GatherPolicy::kKeep);
    if (readers_.saves) surrogate_.HoldSaved(option, Kept(), readers_.kept_from, readers_.release);
    return option;
  }

  Option Regather() const {
    Option option = Passing(GatherPolicy::kRegather);
    const auto [restore, release] = std::pair(readers_.restore, readers_.release);
    if (!retained_) {
      surrogate_.HoldSaved(option, tables_.FromBytes(link_),
                           readers_.inner ? readers_.kept_from : readers_.all.first + 1, release);
    }
    if (background_) {
      Surrogate::Hold(option, Bytes(ReshardingTable::kGatheringBytes),
                      surrogate_.Backward(surrogate_.BlockEnd(readers_.all.last, 1)), restore - 1);
    }
    Surrogate::Hold(option, Bytes(ReshardingTable::kMovingBytes), restore, restore);
    Surrogate::Hold(option, Bytes(ReshardingTable::kCopyBytes), restore + 1, release);
    return option;
  }

  Option Lasting(GatherPolicy policy) const {
    Option option{Seconds(policy)};
    const ReshardingTable resident{.quantity = ReshardingTable::kResidentBytes,
                                   .policy = policy,
                                   .apart = apart_,
                                   .widening = spec_.widening};
    surrogate_.HoldAlways(option, tables_.TableOf(link_, resident), true);
    if (policy == GatherPolicy::kZero2) {
      const int done = surrogate_.Backward(readers_.returning.first);
      Surrogate::Hold(option, tables_.ToBytes(link_), surrogate_.Backward(readers_.returning.last),
                      background_ ? Reduced() : done);
    }
    return option;
  }

 private:
  TableId Seconds(GatherPolicy policy) const {
    ReshardingTable spec = spec_;
    spec.policy = policy;
    return tables_.TableOf(link_, spec);
  }
  TableId Bytes(ReshardingTable::Quantity quantity) const {
    return tables_.TableOf(link_, {.quantity = quantity, .accumulates = spec_.accumulates});
  }
  TableId Kept() const {
    return retained_ ? Bytes(ReshardingTable::kCopyBytes) : tables_.ToBytes(link_);
  }
  int Reduced() const {
    return surrogate_.Backward(surrogate_.BlockStart(readers_.returning.first, -1));
  }

  // The value on its way forward, and its gradient on the way back.
  Option Passing(GatherPolicy policy) const {
    const auto [first, last] = readers_.all;
    Option option{Seconds(policy)};
    option.usages.reserve(background_ || policy == GatherPolicy::kRegather ? 8 : 4);
    if (background_) {
      Surrogate::Hold(option, Bytes(ReshardingTable::kGatheringBytes),
                      surrogate_.BlockStart(first, -1), first - 1);
    }
    Surrogate::Hold(option, Bytes(ReshardingTable::kMovingBytes), first, first);
    Surrogate::Hold(option, Kept(), first + 1, last);
    if (readers_.gradients == 0) return option;
    const int done = surrogate_.Backward(readers_.returning.first);
    Surrogate::Hold(option,
                    is_parameter_ ? Bytes(ReshardingTable::kCopyBytes) : tables_.ToBytes(link_),
                    surrogate_.Backward(readers_.returning.last), done - 1);
    Surrogate::Hold(option, Bytes(ReshardingTable::kMovingBytes), done, done);
    if (background_) {
      Surrogate::Hold(option, Bytes(ReshardingTable::kReducingBytes), done + 1, Reduced());
    }
    return option;
  }

  const Model& model_;
  const Surrogate& surrogate_;
  Tables& tables_;
  int link_;
  Readers readers_;
  bool is_parameter_, retained_, background_, apart_;
  bool lasts_ = false;
  ReshardingTable spec_;
};

std::vector<std::pair<GatherPolicy, Option>> LinkTerms::Options(const Value& value, int link,
                                                                absl::Span<const Use> uses,
                                                                bool first) const {
  const Writer writer(*this, value, link, uses, first);
  std::vector<std::pair<GatherPolicy, Option>> options;
  options.reserve(4);
  options.emplace_back(GatherPolicy::kKeep, writer.Keep());
  const bool crosses = surrogate_.pipeline().ranks > 1 && value.producer != kNone &&
                       model_.block_of[uses.front().op] != model_.block_of[uses.back().op];
  if (writer.saves() && !crosses) options.emplace_back(GatherPolicy::kRegather, writer.Regather());
  for (const GatherPolicy policy : {GatherPolicy::kZero1, GatherPolicy::kZero2}) {
    if (writer.lasts()) options.emplace_back(policy, writer.Lasting(policy));
  }
  return options;
}

}  // namespace shardwright
