// The options of one change of layout in a cost graph: what each costs, and what it holds when.
#pragma once

#include <utility>
#include <vector>

#include "strategy/intra_op/surrogate.h"
#include "strategy/intra_op/tables.h"
#include "strategy/space/space.h"

namespace shardwright {

class LinkTerms {
 public:
  LinkTerms(const Job& job, const Space& space, const Surrogate& surrogate, Tables& tables)
      : job_(job), model_(job.model), space_(space), surrogate_(surrogate), tables_(tables) {}

  // For a link of Tables that serves `uses`. The `first` starts where the value does.
  std::vector<std::pair<GatherPolicy, solver::Option>> Options(const Value& value, int link,
                                                               absl::Span<const Use> uses,
                                                               bool first) const;

 private:
  class Writer;

  const Job& job_;
  const Model& model_;
  const Space& space_;
  const Surrogate& surrogate_;
  Tables& tables_;
};

}  // namespace shardwright
