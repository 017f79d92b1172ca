// The quantities by which a job is near to measured runs, or far from them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "costmodel/cluster.h"
#include "passes/model.h"

namespace shardwright {

// Both ends are positive. One job's range of a quantity is a point.
struct Range {
  std::string quantity;
  double least, most;
};

// `model` has the whole batch, and its step takes `seconds`.
std::vector<Range> QuantitiesOf(const Model& model, const Cluster& cluster, double seconds);

// How far a job lies outside the ranges of some runs.
struct Distance {
  // For a reason that puts it `doublings` away. Several add up as the sides of a box do.
  void Add(double doublings, std::string_view reason);
  void AddOutside(const std::vector<Range>& job, const std::vector<Range>& runs);

  double total = 0;
  double largest = 0;
  std::string main_reason;  // That of the largest.
};

}  // namespace shardwright
