#include "costmodel/step/resharding_graph.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "costmodel/step/fused_reads.h"
#include "graph/layout_text.h"
#include "ops_info/fused_kernels.h"
#include "passes/passes.h"

namespace shardwright {
namespace {

class ReshardingGraphBuilder {
 public:
  ReshardingGraphBuilder(const Model& model, const Sharding& sharding, ReshardingCache& paths,
                         ReshardingGraph& reshardings)
      : model_(model), sharding_(sharding), paths_(paths), reshardings_(reshardings) {}

  absl::Status Run(ShardingChange change) && {
    if (change == ShardingChange::kAnything) {
      reshardings_ = {};
      reshardings_.held_values.resize(model_.values.size());
      reshardings_.to_stored.resize(model_.values.size());
      reshardings_.reads.reserve(model_.reads.size());
      for (const auto& reads : model_.reads) reshardings_.reads.emplace_back(reads.size());
    }
    reshardings_.reruns = RerunsByOp(model_, sharding_.staging.recompute);
    reshardings_.picked = PickReruns(model_, sharding_.staging.recompute);
    for (int v = 0; v < model_.values.size(); ++v) {
      const Value& value = model_.values[v];
      const bool ends = !value.uses.empty() && value.uses.back().op == model_.op_count();
      const bool stored = value.producer == kNone || ends;
      SW_RETURN_IF_ERROR(
          AddValue(v, change >= (stored ? ShardingChange::kStorage : ShardingChange::kAnything)));
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Hop> FindHop(const Value& value, bool gradient, const Layout& from,
                              const Layout& to) {
    const ReshardingPath& path = paths_.Between(value, gradient, from, to);
    const Tensor& tensor = model_.tensor(value);
    if (path.seconds == kInfinity) {
      return BadInput("tensor ", Quote(tensor.name), " cannot go from ",
                      FormatLayout(from, sharding_.mesh), " to ", FormatLayout(to, sharding_.mesh));
    }
    return Hop{&path, BytesOf(value, to)};
  }

  double BytesOf(const Value& value, const Layout& layout) const {
    const double bytes = LocalBytes(layout, model_.tensor(value).type, sharding_.mesh);
    return IsChunked(model_, sharding_, value) ? std::ceil(bytes / kLossChunks) : bytes;
  }

  absl::Status AddValue(int v, bool moved) {
    const Value& value = model_.values[v];
    const ValueSharding& own = sharding_.values[v];
    const bool by_block = sharding_.staging.pipeline.ranks > 1 && value.producer == kNone;
    absl::Span<const Use> rest = value.uses;
    for (int held_value = v;;) {
      size_t count = by_block ? 0 : rest.size();
      while (count < rest.size() &&
             model_.block_of[rest[count].op] == model_.block_of[rest[0].op]) {
        ++count;
      }
      if (moved) SW_RETURN_IF_ERROR(FindHops(v, rest.first(count), held_value));
      CountReaders(v, rest.first(count), held_value);
      rest.remove_prefix(count);
      if (rest.empty()) break;
      held_value = next_held_value_++;
      if (held_value == reshardings_.held_values.size()) reshardings_.held_values.emplace_back();
    }
    if (!moved || value.producer != kNone || !value.gradient) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const Hop hop, FindHop(value, true, own.optimizer, own.stored));
    reshardings_.to_stored[v] = hop.path;
    return absl::OkStatus();
  }

  absl::Status FindHops(int v, absl::Span<const Use> uses, int index) {
    const Value& value = model_.values[v];
    const Layout source = SourceLayout(model_, sharding_, value);
    HeldValue& held_value = reshardings_.held_values[index];
    held_value.bytes = held_value.held_bytes = BytesOf(value, source);
    const Layout& held = value.shared() ? sharding_.values[v].held : source;
    if (value.shared()) {
      SW_ASSIGN_OR_RETURN(
          held_value.to_held,
          FindHop(value, std::ranges::any_of(value.uses, &Use::gradient), source, held));
      held_value.held_bytes = held_value.to_held.bytes;
    }
    for (const Use& use : uses) {
      const std::optional<Layout> wanted = UseLayout(model_, sharding_, use);
      if (!wanted) {
        return BadInput("tensor ", Quote(model_.graph.tensors[use.tensor].name),
                        " is split in a way that the tensor it is a view of cannot be");
      }
      SW_ASSIGN_OR_RETURN(reshardings_.reads[use.op][use.index].hop,
                          FindHop(value, use.gradient, held, *wanted));
    }
    return absl::OkStatus();
  }

  // Settles all that depends on what is recomputed and regathered.
  void CountReaders(int v, absl::Span<const Use> uses, int index) {
    const Value& value = model_.values[v];
    HeldValue& held_value = reshardings_.held_values[index];
    held_value = {v, held_value.bytes, held_value.held_bytes, held_value.to_held};
    held_value.to_held.regathers =
        value.shared() && held_value.to_held.path->copies() && RegathersHeld(model_, sharding_, v);
    held_value.remade = reshardings_.Picked(value.producer) == Rerun::kRemakesResults;
    held_value.saved_narrow = value.from_input && value.producer != kNone;
    for (const Use& use : uses) {
      const OpRange rerun = reshardings_.reruns[use.op];
      OperandRead& read = reshardings_.reads[use.op][use.index];
      read.held_value = index;
      read.gradient = use.gradient;
      read.inner = rerun.contains(value.producer);
      // A fused loss that cannot run in chunks keeps its scores.
      const bool whole = use.op < model_.op_count() &&
                         model_.rule(use.op).operands[use.index].chunked &&
                         !IsChunked(model_, sharding_, value);
      read.saved = use.saved || (whole && use.gradient) || (!rerun.empty() && !read.inner);
      read.hop.regathers =
          read.saved && read.hop.path->copies() && sharding_.ops[use.op].regather[use.index];
      if (held_value.readers++ == 0) held_value.first_reader = use.op;
      if (read.saved) {
        held_value.last_saver = use.op;
        held_value.saved_narrow &=
            (rerun.empty() || read.inner) && model_.rule(use.op).operands[use.index].narrow;
      }
      held_value.reread |= reshardings_.Picked(use.op) > Rerun::kActivation;
      held_value.savers += read.saved ? 1 : 0;
      held_value.gradients += use.gradient ? 1 : 0;
    }
  }

  const Model& model_;
  const Sharding& sharding_;
  ReshardingCache& paths_;
  ReshardingGraph& reshardings_;
  int next_held_value_ = static_cast<int>(model_.values.size());
};

}  // namespace

absl::StatusOr<ReshardingGraph> ReshardingGraph::Of(const Model& model, const Sharding& sharding,
                                                    ReshardingCache& paths) {
  ReshardingGraph reshardings;
  SW_RETURN_IF_ERROR(reshardings.Update(model, sharding, ShardingChange::kAnything, paths));
  return reshardings;
}

absl::Status ReshardingGraph::Update(const Model& model, const Sharding& sharding,
                                     ShardingChange change, ReshardingCache& paths) {
  return ReshardingGraphBuilder(model, sharding, paths, *this).Run(change);
}

}  // namespace shardwright
