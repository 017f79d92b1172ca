#include "passes/factorize.h"

#include <algorithm>
#include <boost/pending/disjoint_sets.hpp>
#include <deque>
#include <map>

namespace shardwright {
namespace {

// Reshapes that disagree could cut a dimension into all its primes; past this, cuts stay local.
constexpr size_t kMaxCutsPerTensor = 8;
// On a mesh of three axes, a tensor with n parts has (n + 3)^3 layouts.
constexpr size_t kMaxMajorParts = 5;
constexpr size_t kMaxMajorFactors = 6;
// A class of parts is minor if more than this share of the operators that touch it cannot split it.
constexpr double kMinorBlockedShare = 0.125;

using Parts = std::vector<std::vector<TensorPart>>;

// Calls visit(factor, operand's tensor, part) for each place where a splittable factor occurs.
template <typename RuleType, typename Visit>
void ForEachOccurrence(const Op& op, RuleType& rule, Visit visit) {
  for (auto& factor : rule.factors) {
    for (size_t i = 0; factor.splittable() && i < factor.parts.size(); ++i) {
      if (const std::optional<Part>& part = factor.parts[i]) {
        visit(factor, OperandTensor(op, i), *part);
      }
    }
  }
}

class CutPropagator {
 public:
  CutPropagator(const Graph& graph, std::vector<Rule>& rules)
      : graph_(graph),
        rules_(rules),
        cuts_(graph.tensors.size()),
        touching_(graph.tensors.size()),
        queued_(graph.ops.size()) {}

  void Run() {
    for (OpId op = 0; op < graph_.ops.size(); ++op) {
      for (size_t i = 0; i < rules_[op].operands.size(); ++i) {
        touching_[OperandTensor(graph_.ops[op], i)].push_back(op);
      }
    }
    for (OpId op = 0; op < graph_.ops.size(); ++op) Publish(op);
    for (; !queue_.empty(); queue_.pop_front()) {
      const OpId op = queue_.front();
      queued_[op] = false;
      for (int f = 0; f < rules_[op].factors.size(); ++f) {
        for (int64_t size = 0; (size = NextCut(op, f)) > 0;) CutFactor(rules_[op], f, size);
      }
      Publish(op);
    }
  }

 private:
  struct Cut {
    int dim;
    int64_t outer;  // The product of the factors outside the cut.
    bool operator==(const Cut&) const = default;
  };

  void Publish(OpId op) {
    ForEachOccurrence(graph_.ops[op], rules_[op], [&](const Factor& f, TensorId t, const Part& p) {
      if (p.outer > 1) Add(t, {p.dim, p.outer});
      if (p.inner > 1) Add(t, {p.dim, p.outer * f.size});
    });
  }

  void Add(TensorId tensor, Cut cut) {
    std::vector<Cut>& cuts = cuts_[tensor];
    if (cuts.size() == kMaxCutsPerTensor || std::ranges::count(cuts, cut) > 0) return;
    cuts.push_back(cut);
    for (const OpId op : touching_[tensor]) {
      if (!queued_[op]) queue_.push_back(op);
      queued_[op] = true;
    }
  }

  // The size of the outer piece that some operand cuts off the factor, or 0.
  int64_t NextCut(OpId op, int f) const {
    const Factor& factor = rules_[op].factors[f];
    for (size_t i = 0; factor.splittable() && i < factor.parts.size(); ++i) {
      const std::optional<Part>& part = factor.parts[i];
      if (!part) continue;
      for (const Cut& cut : cuts_[OperandTensor(graph_.ops[op], i)]) {
        if (cut.dim != part->dim || cut.outer % part->outer != 0) continue;
        const int64_t size = cut.outer / part->outer;
        if (size > 1 && size < factor.size && factor.size % size == 0) return size;
      }
    }
    return 0;
  }

  const Graph& graph_;
  std::vector<Rule>& rules_;
  std::vector<std::vector<Cut>> cuts_;
  std::vector<std::vector<OpId>> touching_;
  std::vector<bool> queued_;
  std::deque<OpId> queue_;
};

size_t IndexOf(const std::vector<TensorPart>& parts, const Part& part) {
  return std::ranges::find(parts, part, &TensorPart::part) - parts.begin();
}

Parts CollectParts(const Graph& graph, const std::vector<Rule>& rules) {
  Parts parts(graph.tensors.size());
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    ForEachOccurrence(graph.ops[op], rules[op], [&](const Factor&, TensorId t, const Part& part) {
      if (IndexOf(parts[t], part) == parts[t].size()) parts[t].push_back({part});
    });
  }
  for (std::vector<TensorPart>& own : parts) std::ranges::sort(own, {}, &TensorPart::part);
  return parts;
}

// Parts that a chain of factors joins are one thing, such as the sequence: a class.
class Classes {
 public:
  Classes(const Graph& graph, const std::vector<Rule>& rules, const Parts& parts)
      : first_(Offsets(parts)), sets_(first_.back()) {
    for (OpId op = 0; op < graph.ops.size(); ++op) {
      const Factor* current = nullptr;
      size_t anchor = 0;
      ForEachOccurrence(graph.ops[op], rules[op], [&](const Factor& f, TensorId t, const Part& p) {
        const size_t node = first_[t] + IndexOf(parts[t], p);
        if (std::exchange(current, &f) != &f) anchor = node;
        sets_.union_set(anchor, node);
      });
    }
  }

  size_t count() const { return first_.back(); }
  size_t Of(TensorId tensor, size_t part) { return sets_.find_set(first_[tensor] + part); }

 private:
  static std::vector<size_t> Offsets(const Parts& parts) {
    std::vector<size_t> offsets = {0};
    for (const auto& own : parts) offsets.push_back(offsets.back() + own.size());
    return offsets;
  }

  std::vector<size_t> first_;
  boost::disjoint_sets_with_storage<> sets_;
};

struct ClassFacts {
  int touched = 0, blocked = 0;
  bool batch = false;
  bool weight_dim = false;   // It is a whole dimension of some weight matrix.
  bool weight_tail = false;  // It is the innermost of several parts there, as a head's size is.

  bool minor() const {
    return !batch && !weight_dim && (weight_tail || blocked > kMinorBlockedShare * touched);
  }
};

std::vector<ClassFacts> GatherFacts(const Graph& graph, const std::vector<Rule>& rules,
                                    const Parts& parts, Classes& classes) {
  std::vector<ClassFacts> facts(classes.count());
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    if (rules[op].traits.kernel == Kernel::kView) continue;
    std::map<size_t, bool> can_split;
    for (size_t i = 0; i < rules[op].operands.size(); ++i) {
      const TensorId t = OperandTensor(graph.ops[op], i);
      for (size_t k = 0; k < parts[t].size(); ++k) can_split[classes.Of(t, k)] = false;
    }
    ForEachOccurrence(graph.ops[op], rules[op], [&](const Factor&, TensorId t, const Part& part) {
      can_split[classes.Of(t, IndexOf(parts[t], part))] = true;
    });
    for (const auto [id, can] : can_split) {
      ++facts[id].touched;
      facts[id].blocked += can ? 0 : 1;
    }
  }
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    const Tensor& tensor = graph.tensors[t];
    const bool weight = tensor.role == Role::kParameter && tensor.type.shape.size() > 1;
    for (size_t k = 0; k < parts[t].size(); ++k) {
      const Part& part = parts[t][k].part;
      ClassFacts& setting = facts[classes.Of(t, k)];
      setting.batch |= part.StartsWith({tensor.batch_dim});
      setting.weight_dim |= weight && part.outer == 1 && part.inner == 1;
      setting.weight_tail |= weight && part.outer > 1 && part.inner == 1 && k > 0 &&
                             parts[t][k - 1].part.dim == part.dim;
    }
  }
  return facts;
}

// Makes minor all but the `most` largest of the items that are not so already, sparing the batch.
template <typename Item, typename SizeOf>
void KeepLargest(std::vector<Item>& items, size_t most, SizeOf size_of) {
  std::vector<Item*> major;
  for (Item& item : items) {
    if (!item.minor && size_of(item) > 1) major.push_back(&item);
  }
  std::ranges::stable_sort(major, std::greater(), [&](const Item* item) {
    return std::pair(item->batch, size_of(*item));
  });
  for (size_t i = most; i < major.size(); ++i) major[i]->minor = true;
}

}  // namespace

Parts Factorize(const Graph& graph, std::vector<Rule>& rules) {
  CutPropagator(graph, rules).Run();
  Parts parts = CollectParts(graph, rules);
  Classes classes(graph, rules, parts);
  const std::vector<ClassFacts> facts = GatherFacts(graph, rules, parts, classes);
  for (TensorId t = 0; t < graph.tensors.size(); ++t) {
    for (size_t k = 0; k < parts[t].size(); ++k) {
      parts[t][k].batch = facts[classes.Of(t, k)].batch;
      parts[t][k].minor = facts[classes.Of(t, k)].minor();
    }
    KeepLargest(parts[t], kMaxMajorParts,
                [&](const TensorPart& p) { return p.part.Size(graph.tensors[t].type.shape); });
  }
  for (OpId op = 0; op < graph.ops.size(); ++op) {
    ForEachOccurrence(graph.ops[op], rules[op], [&](Factor& factor, TensorId t, const Part& part) {
      const TensorPart& own = parts[t][IndexOf(parts[t], part)];
      factor.batch |= own.batch;
      factor.minor |= own.minor;
    });
    KeepLargest(rules[op].factors, kMaxMajorFactors,
                [](const Factor& f) { return f.splittable() ? f.size : 1; });
  }
  return parts;
}

}  // namespace shardwright
