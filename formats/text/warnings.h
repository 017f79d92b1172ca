// The sentences in a result: its warnings, its advice, and the basis of its expected error. The
// planner and the cost model give these as data, and they are worded only here.
#pragma once

#include <string>
#include <string_view>

#include "costmodel/profiles/accuracy.h"
#include "shardwright/v1/plan.pb.h"
#include "strategy/planner.h"
#include "strategy/space/framework_constraints.h"
#include "strategy/what_if.h"

namespace shardwright {

Warnings WarningsOf(const Model& model);
Warnings WarningsOf(const Cluster& cluster);
Warnings WarningsOf(const Job& job);  // Its model's and its cluster's too.
Warnings WarningsOf(const SearchCaveats& caveats);

std::string Describe(const IdleAxis& axis);
std::string Describe(Inexpressible part);
std::string Describe(const WhatIf& what_if);
std::string DescribeBasis(const Accuracy& accuracy, const Cluster& cluster);
std::string DescribeChangedCost(const v1::Cost& saved, const v1::Cost& now);

inline constexpr std::string_view kFp8Warning =
    "the plan was made for fp8, which is not modelled; it is estimated in bf16";
inline constexpr std::string_view kForwardTwiceWarning =
    "the module returns no loss, so its micro-batches run forward a second time once the loss is "
    "known; computing the loss in the module would save that";

template <typename Message>
void AddWarnings(const Warnings& warnings, Message& message) {
  message.mutable_warnings()->Add(warnings.begin(), warnings.end());
}

}  // namespace shardwright
