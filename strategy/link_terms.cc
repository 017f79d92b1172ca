#include "strategy/link_terms.h"

namespace shardwright {

using solver::Option;
using solver::TableId;

class LinkTerms::Writer {
 public:
  Writer(const LinkTerms& terms, const Value& value, int link, absl::Span<const Use> uses,
         bool first)
      : model_(terms.model_),
        stand_in_(terms.stand_in_),
        tables_(terms.tables_),
        link_(link),
        readers_(stand_in_.ReadersOf(value, uses)),
        is_parameter_(model_.tensor(value).role == Role::kParameter),
        // Whether the value's buffer outlives these readers whatever they do.
        retained_(!first || value.producer == kNone ||
                  model_.rule(value.producer).output(value.result).saved),
        background_(is_parameter_ && first && terms.job_.overlap),
        price_{.rerun = readers_.inner} {
    if (!is_parameter_ || !first) return;
    const bool free = value.gradient && terms.space_.pins.OnParameter(value.tensor).empty();
    price_.parameter = true;
    price_.accumulates = readers_.gradients > 0 && model_.micro_batches > 1;
    price_.widening = SumWidening(terms.job_, model_.tensor(value).type.dtype);
    price_.once_weight = stand_in_.once_weight();
    price_.exposure = stand_in_.ExposureAt(readers_.all.first);
    if (free || (model_.tensor(value).trainable && !value.gradient)) {
      price_.zero = terms.space_.fixed.zero;
    }
    price_.must_shard = free && price_.zero > 0 && Elements(model_.tensor(value).type.shape) > 1;
    lasts_ = free && price_.zero != 0 && price_.zero != 3 &&
             terms.space_.pins.dialect() == Dialect::kAny;
  }

  bool saves() const { return readers_.saves; }
  bool lasts() const { return lasts_; }

  Option Keep() const {
    Option option = Passing(Keeping::kKeep);
    if (readers_.saves) stand_in_.HoldSaved(option, Kept(), readers_.kept_from, readers_.release);
    return option;
  }

  Option Regather() const {
    Option option = Passing(Keeping::kRegather);
    const auto [restore, release] = std::pair(readers_.restore, readers_.release);
    if (!retained_) {
      stand_in_.HoldSaved(option, tables_.FromBytes(link_),
                          readers_.inner ? readers_.kept_from : readers_.all.first + 1, release);
    }
    if (background_) {
      StandIn::Hold(option, Bytes(LinkPrice::kGatheringBytes),
                    stand_in_.Backward(stand_in_.BlockEnd(readers_.all.last, 1)), restore - 1);
    }
    StandIn::Hold(option, Bytes(LinkPrice::kMovingBytes), restore, restore);
    StandIn::Hold(option, Bytes(LinkPrice::kCopyBytes), restore + 1, release);
    return option;
  }

  Option Lasting(Keeping keeping) const {
    Option option{Seconds(keeping)};
    const LinkPrice resident{.quantity = LinkPrice::kResidentBytes,
                             .keeping = keeping,
                             .apart = model_.graph.plain_parameters,
                             .widening = price_.widening};
    stand_in_.HoldAlways(option, tables_.TableOf(link_, resident), true);
    if (keeping == Keeping::kGradients) {
      const int done = stand_in_.Backward(readers_.returning.first);
      StandIn::Hold(option, tables_.ToBytes(link_), stand_in_.Backward(readers_.returning.last),
                    background_ ? Reduced() : done);
    }
    return option;
  }

 private:
  TableId Seconds(Keeping keeping) const {
    LinkPrice price = price_;
    price.keeping = keeping;
    return tables_.TableOf(link_, price);
  }
  TableId Bytes(LinkPrice::Quantity quantity) const {
    return tables_.TableOf(link_, {.quantity = quantity, .accumulates = price_.accumulates});
  }
  TableId Kept() const { return retained_ ? Bytes(LinkPrice::kCopyBytes) : tables_.ToBytes(link_); }
  int Reduced() const {
    return stand_in_.Backward(stand_in_.BlockStart(readers_.returning.first, -1));
  }

  // The value on its way forward, and its gradient on the way back.
  Option Passing(Keeping keeping) const {
    const auto [first, last] = readers_.all;
    Option option{Seconds(keeping)};
    if (background_) {
      StandIn::Hold(option, Bytes(LinkPrice::kGatheringBytes), stand_in_.BlockStart(first, -1),
                    first - 1);
    }
    StandIn::Hold(option, Bytes(LinkPrice::kMovingBytes), first, first);
    StandIn::Hold(option, Kept(), first + 1, last);
    if (readers_.gradients == 0) return option;
    const int done = stand_in_.Backward(readers_.returning.first);
    StandIn::Hold(option, is_parameter_ ? Bytes(LinkPrice::kCopyBytes) : tables_.ToBytes(link_),
                  stand_in_.Backward(readers_.returning.last), done - 1);
    StandIn::Hold(option, Bytes(LinkPrice::kMovingBytes), done, done);
    if (background_) StandIn::Hold(option, Bytes(LinkPrice::kReducingBytes), done + 1, Reduced());
    return option;
  }

  const Model& model_;
  const StandIn& stand_in_;
  Tables& tables_;
  int link_;
  Readers readers_;
  bool is_parameter_, retained_, background_;
  bool lasts_ = false;
  LinkPrice price_;
};

std::vector<std::pair<Keeping, Option>> LinkTerms::Options(const Value& value, int link,
                                                           absl::Span<const Use> uses,
                                                           bool first) const {
  const Writer writer(*this, value, link, uses, first);
  std::vector<std::pair<Keeping, Option>> options = {{Keeping::kKeep, writer.Keep()}};
  const bool crosses = stand_in_.pipeline().ranks > 1 && value.producer != kNone &&
                       model_.block_of[uses.front().op] != model_.block_of[uses.back().op];
  if (writer.saves() && !crosses) options.emplace_back(Keeping::kRegather, writer.Regather());
  for (const Keeping keeping : {Keeping::kWeights, Keeping::kGradients}) {
    if (writer.lasts()) options.emplace_back(keeping, writer.Lasting(keeping));
  }
  return options;
}

}  // namespace shardwright
