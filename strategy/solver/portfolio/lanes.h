// Dynamic programming at sixteen sets of multipliers at once, one in each lane of a vector.
//
// The penalty on memory is convex, so each lane's least sum is a lower bound on the penalised cost,
// and so is the largest of them. A beam search that is ranked by that bound then finds solutions
// that no single set of multipliers would.
#pragma once

#include <cstdint>
#include <vector>

#include "strategy/solver/portfolio/region.h"

namespace shardwright::solver {

inline constexpr int kLanes = 16;

struct alignas(64) Lanes {
  float lane[kLanes];
};

// A table that a member's bucket adds in. Its fastest index is that member's candidate.
struct LaneInput {
  int offset;
  int member;  // The one whose table it is; or for an edge, its other end.
};

struct LaneTables {
  struct Bucket {
    int own;    // The offset of the member's own costs, by candidate.
    int table;  // The offset of its table, by its scope's candidates, the first changing fastest.
    int first_child, end_child, first_edge, end_edge;  // In `inputs`.
  };

  std::vector<Bucket> buckets;  // By member.
  std::vector<LaneInput> inputs;
  std::vector<Lanes> lanes;  // Own costs and tables.
  std::vector<float> edges;
};

struct Leaf {
  float bound;
  std::vector<uint8_t> choices;  // By member, its candidate.
};

// Fills the tables from the own costs and the edges. Returns the work done.
double FillTables(const OrderedRegion& ordered, LaneTables& tables);

// Up to `width` assignments whose bounds are below `cutoff`. Each lane's bound starts from `start`.
// Adds to `work`.
std::vector<Leaf> SearchBeam(const OrderedRegion& ordered, const LaneTables& tables,
                             const Lanes& start, int width, float cutoff, double& work);

}  // namespace shardwright::solver
