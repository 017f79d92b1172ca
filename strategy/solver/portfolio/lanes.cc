#include "strategy/solver/portfolio/lanes.h"

#include <algorithm>

#include "strategy/solver/portfolio/work.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "strategy/solver/portfolio/lanes.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwright::solver::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kLanes>;
constexpr Tag kTag;
constexpr int kWidth = hn::MaxLanes(kTag);

// All the lanes, in as many registers as that takes.
struct Registers {
  template <typename Function>
  static HWY_INLINE Registers Of(Function part_at) {
    Registers result;
    HWY_UNROLL(4)
    for (int i = 0; i < kLanes / kWidth; ++i) result.parts[i] = part_at(i);
    return result;
  }
  static HWY_INLINE Registers Load(const Lanes& from) {
    return Of([&](size_t i) HWY_ATTR { return hn::Load(kTag, from.lane + i * kWidth); });
  }
  static HWY_INLINE Registers All(float value) {
    return Of([&](int) HWY_ATTR { return hn::Set(kTag, value); });
  }

  HWY_INLINE void Store(Lanes& to) const {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kLanes / kWidth; ++i) hn::Store(parts[i], kTag, to.lane + i * kWidth);
  }
  HWY_INLINE Registers operator+(const Registers& other) const {
    return Of([&](int i) HWY_ATTR { return hn::Add(parts[i], other.parts[i]); });
  }
  HWY_INLINE Registers operator-(const Registers& other) const {
    return Of([&](int i) HWY_ATTR { return hn::Sub(parts[i], other.parts[i]); });
  }
  HWY_INLINE Registers Min(const Registers& other) const {
    return Of([&](int i) HWY_ATTR { return hn::Min(parts[i], other.parts[i]); });
  }
  HWY_INLINE float Largest() const {
    hn::Vec<Tag> most = parts[0];
    HWY_UNROLL(4)
    for (int i = 1; i < kLanes / kWidth; ++i) most = hn::Max(most, parts[i]);
    return hn::ReduceMax(kTag, most);
  }

  hn::Vec<Tag> parts[kLanes / kWidth];
};

int SizeOf(const OrderedRegion& ordered, int member) {
  return ordered.region.firsts[member + 1] - ordered.region.firsts[member];
}

// One bucket's sum for a candidate. `offsets` are those of its inputs, children first.
HWY_INLINE Registers Sum(const LaneTables& tables, const LaneTables::Bucket& bucket,
                         const int* offsets, int candidate) {
  const Lanes* const lanes = tables.lanes.data() + candidate;
  Registers sum = Registers::Load(lanes[bucket.own]);
  for (int i = bucket.first_child; i < bucket.end_child; ++i) {
    sum = sum + Registers::Load(lanes[*offsets++]);
  }
  float edges = 0;
  for (int i = bucket.first_edge; i < bucket.end_edge; ++i) {
    edges += tables.edges[*offsets++ + candidate];
  }
  return sum + Registers::All(edges);
}

// By entry of the member's table and then by input, where that input's part starts.
void ListOffsets(const OrderedRegion& ordered, const LaneTables& tables, int member,
                 std::vector<int>& offsets, std::vector<int>& strides) {
  const LaneTables::Bucket& bucket = tables.buckets[member];
  const absl::Span<const LaneInput> inputs(tables.inputs.data() + bucket.first_child,
                                           bucket.end_edge - bucket.first_child);
  offsets.clear();
  for (const LaneInput& input : inputs) offsets.push_back(input.offset);
  strides.resize(inputs.size());
  for (const int axis : ordered.Scope(member)) {
    for (int i = 0; i < inputs.size(); ++i) {
      strides[i] = inputs[i].member == axis ? SizeOf(ordered, member) : 0;
      if (bucket.first_child + i >= bucket.end_child) continue;
      for (int stride = 1; const int other : ordered.Scope(inputs[i].member)) {
        if (other == axis) strides[i] = stride;
        stride *= SizeOf(ordered, other);
      }
    }
    const size_t block = offsets.size();
    offsets.resize(block * SizeOf(ordered, axis));
    for (size_t at = block; at < offsets.size(); at += inputs.size()) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        offsets[at + i] = offsets[at - block + i] + strides[i];
      }
    }
  }
}

double VectorFillTables(const OrderedRegion& ordered, LaneTables& tables) {
  std::vector<int> offsets;
  std::vector<int> strides;
  double additions = 0;
  for (int member = ordered.region.size() - 1; member >= 0; --member) {
    const LaneTables::Bucket bucket = tables.buckets[member];
    const int size = SizeOf(ordered, member);
    const size_t inputs = bucket.end_edge - bucket.first_child;
    ListOffsets(ordered, tables, member, offsets, strides);
    const size_t entries = inputs == 0 ? 1 : offsets.size() / inputs;
    for (size_t entry = 0; entry < entries; ++entry) {
      const int* const own = offsets.data() + entry * inputs;
      Registers least = Sum(tables, bucket, own, 0);
      for (int a = 1; a < size; ++a) least = least.Min(Sum(tables, bucket, own, a));
      least.Store(tables.lanes[bucket.table + entry]);
    }
    additions += static_cast<double>(entries * (size + 1) * (inputs + 2)) + 100;
  }
  return kWorkPerLaneAddition * additions;
}

std::vector<Leaf> VectorSearchBeam(const OrderedRegion& ordered, const LaneTables& tables,
                                   const Lanes& start, int width, float cutoff, double& work) {
  struct Child {
    float bound;
    int number;  // Its parent times kMaxCandidates, plus its candidate.
  };
  const size_t count = ordered.region.size();
  Registers root = Registers::Load(start);
  for (int member = 0; member < count; ++member) {
    if (!ordered.Scope(member).empty()) continue;
    root = root + Registers::Load(tables.lanes[tables.buckets[member].table]);
  }
  if (root.Largest() >= cutoff) return {};

  std::vector<Lanes> bounds(width);
  std::vector<Lanes> child_bounds(static_cast<size_t>(width) * kMaxCandidates);
  std::vector<uint8_t> choices(width * count);
  std::vector<uint8_t> next_choices(width * count);
  std::vector<Child> children = {{root.Largest(), 0}};
  std::vector<int> offsets;
  root.Store(bounds[0]);
  for (int member = 0; member < count && !children.empty(); ++member) {
    const LaneTables::Bucket bucket = tables.buckets[member];
    const int size = SizeOf(ordered, member);
    const int parents = static_cast<int>(children.size());
    offsets.resize(bucket.end_edge - bucket.first_child);
    children.clear();
    float worst = cutoff;
    for (int parent = 0; parent < parents; ++parent) {
      const uint8_t* const chosen = &choices[parent * count];
      // In the table of `owner`, with `member` at its first candidate.
      const auto entry = [&](int owner) {
        int index = 0;
        for (int stride = 1; const int other : ordered.Scope(owner)) {
          index += other == member ? 0 : stride * chosen[other];
          stride *= SizeOf(ordered, other);
        }
        return index;
      };
      for (int i = bucket.first_child; i < bucket.end_edge; ++i) {
        const LaneInput input = tables.inputs[i];
        offsets[i - bucket.first_child] =
            input.offset +
            (i < bucket.end_child ? entry(input.member) : size * chosen[input.member]);
      }
      const Registers least = Registers::Load(tables.lanes[bucket.table + entry(member)]);
      for (int a = 0; a < size; ++a) {
        const Registers sum =
            Registers::Load(bounds[parent]) + (Sum(tables, bucket, offsets.data(), a) - least);
        const Child child{sum.Largest(), parent * kMaxCandidates + a};
        if (!(child.bound < worst)) continue;
        sum.Store(child_bounds[child.number]);
        if (children.size() < width) children.emplace_back();
        auto place = children.end() - 1;
        for (; place != children.begin() && place[-1].bound > child.bound; --place) {
          *place = place[-1];
        }
        *place = child;
        if (children.size() == width) worst = children.back().bound;
      }
    }
    for (size_t i = 0; i < children.size(); ++i) {
      bounds[i] = child_bounds[children[i].number];
      std::copy_n(&choices[children[i].number / kMaxCandidates * count], member,
                  &next_choices[i * count]);
      next_choices[i * count + member] = children[i].number % kMaxCandidates;
    }
    std::swap(choices, next_choices);
    work += kWorkPerLaneAddition * parents *
            ((size + 4) * (static_cast<double>(offsets.size()) + 8) + member / 32.0);
  }
  std::vector<Leaf> leaves;
  leaves.reserve(children.size());
  for (size_t i = 0; i < children.size(); ++i) {
    const uint8_t* const chosen = choices.data() + i * count;
    leaves.push_back({children[i].bound, {chosen, chosen + count}});
  }
  return leaves;
}

}  // namespace
}  // namespace shardwright::solver::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwright::solver {

HWY_EXPORT(VectorFillTables);
HWY_EXPORT(VectorSearchBeam);

double FillTables(const OrderedRegion& ordered, LaneTables& tables) {
  return HWY_DYNAMIC_DISPATCH(VectorFillTables)(ordered, tables);
}

std::vector<Leaf> SearchBeam(const OrderedRegion& ordered, const LaneTables& tables,
                             const Lanes& start, int width, float cutoff, double& work) {
  return HWY_DYNAMIC_DISPATCH(VectorSearchBeam)(ordered, tables, start, width, cutoff, work);
}

}  // namespace shardwright::solver
#endif
