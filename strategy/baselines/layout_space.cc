#include "strategy/baselines/layout_space.h"

#include <algorithm>
#include <numeric>

#include "strategy/baselines/conventional.h"
#include "strategy/space/conventional_mesh.h"
#include "strategy/space/meshes.h"

namespace shardwright {
namespace {

// Nobody runs Megatron's split over more devices than this.
constexpr int64_t kMaxTensorParallel = 64;
constexpr int64_t kFewExperts = 16;
// Each count of stages at a rank is evaluated over all the layers. Were all tried on a very deep
// model, the sweep would take quadratic time.
constexpr int kMostLayersForEveryVpp = 256;
constexpr std::array kVppsOfDeepModels = {1, 2, 4, 8};

// The divisors of `number` that `wanted` likes; or the fixed value, if that is one.
template <typename Predicate>
std::vector<int64_t> Degrees(int64_t number, std::optional<int64_t> fixed, Predicate wanted) {
  std::vector<int64_t> degrees = Divisors(number);
  std::erase_if(degrees, [&](int64_t d) { return fixed ? d != *fixed : d > 1 && !wanted(d); });
  return degrees;
}

std::vector<Recompute> LevelsOf(const Model& model, const Choices& fixed) {
  if (fixed.recompute) return {fixed.OrDefaults().recompute};
  std::vector<Recompute> levels;
  for (const Recompute level : kRecomputeLevels) {
    const bool differs = std::ranges::any_of(model.blocks, [&](const Block& block) {
      return block.layer && !block.RerunsAt(level).empty();
    });
    if (level == Recompute::kNone || differs) levels.push_back(level);
  }
  return levels;
}

StageLayout StageLayoutOf(const Model& model, const Pipeline& pipeline, std::vector<int> uneven) {
  const std::vector<int> layers =
      uneven.empty() ? EvenLayers(model.LayerCount(), pipeline.stages()) : uneven;
  StageLayout layout{pipeline, std::move(uneven), CutsOfLayers(model, layers),
                     std::vector<int>(pipeline.ranks), std::ranges::max(layers)};
  for (int stage = 0; stage < pipeline.stages(); ++stage) {
    layout.rank_layers[pipeline.RankOf(stage)] += layers[stage];
  }
  return layout;
}

// Adds those that are new, and not even.
void AddWeightedSplits(const Model& model, int stages, std::vector<std::vector<int>>& splits) {
  constexpr int kMostWeight = 2;
  const std::vector<int> even = EvenLayers(model.LayerCount(), stages);
  for (int front = 0; front <= (model.blocks.front().layer ? 0 : kMostWeight); ++front) {
    for (int back = 0; back <= (model.blocks.back().layer ? 0 : kMostWeight); ++back) {
      std::vector<int> layers = EvenLayers(model.LayerCount() + front + back, stages);
      if (layers.front() < std::max(front, 1) || layers.back() < std::max(back, 1)) continue;
      layers.front() -= front;
      layers.back() -= back;
      if (layers != even && std::ranges::count(splits, layers) == 0) {
        splits.push_back(std::move(layers));
      }
    }
  }
}

}  // namespace

bool MayUseSchedule(const Model& model, const Choices& fixed, Schedule schedule) {
  if (fixed.schedule) return static_cast<int64_t>(schedule) == *fixed.schedule;
  return schedule == Schedule::k1F1B || model.training;
}

LayoutSpace::LayoutSpace(const Workload& workload, const Choices& fixed,
                         const std::optional<Mesh>& mesh, StageSplits splits)
    : workload_(workload),
      model_(workload.job().model),
      fixed_(fixed),
      mesh_(mesh),
      batch_(model_.Batch()),
      counts_(workload.MicroBatchCounts()),
      divisors_(Divisors(workload.job().cluster.devices())),
      levels_(LevelsOf(model_, fixed)) {
  const int64_t devices = workload.job().cluster.devices();
  const int64_t sequence = workload.extents().sequence;
  const int layers = model_.graph.holds_backward ? 1 : model_.LayerCount();
  const StageBalancer balancer(workload.job());
  LayoutSpec spec{.plain_attention = fixed.attention == 1,
                  .fsdp2 = workload.job().cluster.runtime.fsdp2};
  for (const int64_t pp : Degrees(devices, fixed.pp, [&](int64_t d) { return d <= layers; })) {
    ListStages(pp, balancer, splits);
    for (const int64_t cp :
         Degrees(devices / pp, fixed.cp, [&](int64_t d) { return sequence % d == 0; })) {
      for (const int64_t tp : Degrees(devices / pp / cp, fixed.tp,
                                      [](int64_t d) { return d <= kMaxTensorParallel; })) {
        const int64_t dp = devices / pp / cp / tp;
        std::tie(spec.dp, spec.tp, spec.pp, spec.cp) = std::tuple(dp, tp, pp, cp);
        if (dp == fixed.dp.value_or(dp)) ListExperts(spec);
      }
    }
  }
}

void LayoutSpace::ListStages(int64_t pp, const StageBalancer& balancer, StageSplits splits) {
  const bool deep = model_.LayerCount() > kMostLayersForEveryVpp;
  const int64_t most = pp > 1 ? MostEvenStages(model_) / pp : 1;
  std::vector<StageLayout>& layouts = stage_layouts_[pp];
  for (int vpp = 1; vpp <= most; ++vpp) {
    if (fixed_.vpp ? vpp != *fixed_.vpp : deep && std::ranges::count(kVppsOfDeepModels, vpp) == 0) {
      continue;
    }
    for (size_t index = 0; index < (pp > 1 ? kScheduleNames.size() : 1); ++index) {
      const Pipeline pipeline{static_cast<int>(pp), vpp, static_cast<Schedule>(index)};
      if (!MayUseSchedule(model_, fixed_, pipeline.schedule)) continue;
      if (IsV(pipeline.schedule) && vpp != 2) continue;
      layouts.push_back(StageLayoutOf(model_, pipeline, {}));
      std::vector<std::vector<int>> uneven;
      if (std::optional<std::vector<int>> layers = balancer.Balance(pipeline)) {
        uneven.push_back(*std::move(layers));
      }
      if (splits == StageSplits::kWeighted && pp > 1) {
        AddWeightedSplits(model_, pipeline.stages(), uneven);
      }
      for (std::vector<int>& layers : uneven) {
        layouts.push_back(StageLayoutOf(model_, pipeline, std::move(layers)));
      }
    }
  }
  for (const int64_t count : counts_) {
    std::vector<RunnableStages>& all = runnable_[{pp, count}].all;
    for (const StageLayout& layout : layouts) {
      if (!layout.pipeline.CanRun(count)) continue;
      all.push_back({&layout, FamiliesOfPipeline(layout.pipeline, count)});
    }
  }
}

// An expert's matrices are split within a node, or else as attention's are. Where there are many
// experts, any other split is tried only in place of ep, or beyond the largest.
void LayoutSpace::ListExperts(LayoutSpec spec) {
  const int64_t experts = workload_.extents().experts;
  const int64_t devices = spec.dp * spec.cp * spec.tp;
  const int64_t node = workload_.job().cluster.levels[0].size;
  const int64_t widest =
      fixed_.tp ? spec.tp : std::max(spec.tp, std::min(node, kMaxTensorParallel));
  const std::optional<int64_t> only = experts > 1 || fixed_.etp ? fixed_.etp : spec.tp;
  for (const int64_t etp : Degrees(devices, only, [&](int64_t d) { return d <= widest; })) {
    spec.etp = etp == spec.tp ? 0 : etp;
    for (const int64_t ep :
         Degrees(devices / etp, fixed_.ep, [&](int64_t d) { return experts % d == 0; })) {
      spec.ep = ep;
      const bool usual = spec.etp <= 1 || experts <= kFewExperts || fixed_.etp || fixed_.ep;
      if (!usual && ep > 1 && ep < std::gcd(experts, devices / etp)) continue;
      if (!ZeroChoicesOf(spec).empty()) ListModes(spec);
    }
  }
}

void LayoutSpace::ListModes(LayoutSpec spec) {
  const bool has_ulysses = spec.cp > 1 && workload_.extents().query_heads > 1;
  for (const bool sp : {false, true}) {
    if (fixed_.sp ? sp != (*fixed_.sp == 1) : sp && spec.tp == 1) continue;
    for (const ContextMode mode : {ContextMode::kRing, ContextMode::kUlysses}) {
      if (fixed_.cp_mode ? static_cast<int64_t>(mode) != *fixed_.cp_mode
                         : mode == ContextMode::kUlysses && !has_ulysses) {
        continue;
      }
      spec.sp = sp;
      spec.cp_mode = mode;
      const auto [entry, added] =
          group_indices_.try_emplace({spec.cp, spec.tp, sp, mode, spec.etp > 0}, groups_.size());
      if (added) groups_.emplace_back();
      groups_[entry->second].push_back(spec);
    }
  }
}

void LayoutSpace::SetCount(int64_t count, LayoutSpec& split) const {
  split.micro_batches = count;
  split.micro = CeilDiv(batch_ / count, split.dp);
  split.uneven_batch = split.dp * split.micro * count != batch_;
}

std::vector<int64_t> LayoutSpace::CountsOf(const LayoutSpec& split) const {
  const bool simplest = split.pp * split.cp * split.ep == 1 && split.etp == 0;
  const bool given = fixed_.micro_batches.has_value();
  std::vector<int64_t> counts;
  for (const int64_t count : counts_) {
    const int64_t samples = batch_ / count;
    // With at most half a sample for each rank, a smaller dp does as well.
    const bool idle = 2 * samples <= split.dp;
    if (idle && !given && (count > 1 || !(simplest || fixed_.dp))) break;
    if (samples % split.dp != 0 && batch_ % split.dp == 0 && !given) continue;
    if (count == fixed_.micro_batches.value_or(count) &&
        (!fixed_.micro || *fixed_.micro == CeilDiv(samples, split.dp)) &&
        StageLayoutCount(split.pp, count) > 0) {
      counts.push_back(count);
    }
  }
  return counts;
}

std::vector<ZeroChoice> LayoutSpace::ZeroChoicesOf(const LayoutSpec& split) const {
  const int64_t devices = split.dp * split.cp * split.tp;
  const int64_t node = workload_.job().cluster.Tiers().front().size;
  std::vector<ZeroChoice> choices;
  LayoutSpec spec = split;
  for (const int64_t replicate : divisors_) {
    if (replicate != fixed_.replicate.value_or(replicate) || split.dp % replicate != 0 ||
        devices / replicate % (split.ep * split.expert_tp()) != 0) {
      continue;
    }
    spec.replicate = replicate;
    // Only the experts' own mesh makes for too many axes.
    if ((split.ep > 1 || split.etp > 0) && ConventionalRank(spec) > kMaxMeshAxes) continue;
    if (mesh_ && !MeshChoice::Of(StageMesh(spec), *mesh_)) continue;
    const bool shares =
        split.dp / replicate * split.cp > 1 || split.expert_tp() * split.ep < split.tp;
    const bool chosen = replicate > 1 && !fixed_.replicate;
    // Below ZeRO 3, a smaller group saves traffic only in a node, or if no expert is sharded.
    const bool saves =
        fixed_.zero || devices / replicate <= std::max(node, split.ep * split.expert_tp());
    for (int zero = chosen && !saves ? 3 : 0; zero <= 3; ++zero) {
      const bool differs = zero > 0 && shares && (model_.training || zero == 3);
      const bool stands_for_fsdp = zero == 3 && split.tp * split.pp > 1;
      const bool listed =
          fixed_.zero ? zero == *fixed_.zero : zero == 0 || differs || stands_for_fsdp;
      if (listed && (differs || !chosen)) choices.push_back({replicate, zero});
    }
  }
  return choices;
}

int64_t LayoutSpace::StageLayoutCount(int64_t pp, int64_t count) const {
  return std::ssize(runnable_.at({pp, count}).all);
}

int64_t LayoutSpace::SizeOf(const std::vector<LayoutSpec>& group) const {
  int64_t size = 0;
  for (const LayoutSpec& split : group) {
    int64_t stages = 0;
    for (const int64_t count : CountsOf(split)) stages += StageLayoutCount(split.pp, count);
    if (stages > 0) size += stages * std::ssize(ZeroChoicesOf(split));
  }
  return size;
}

const std::vector<RunnableStages>& LayoutSpace::StagesOf(int64_t pp, int64_t count) const {
  Runnable& runnable = runnable_.at({pp, count});
  std::call_once(runnable.filled, [&] {
    const RunnableStages* last = nullptr;
    for (RunnableStages& own : runnable.all) {
      const Pipeline& pipeline = own.layout->pipeline;
      const RunnableStages* before = std::exchange(last, &own);
      if (before != nullptr && before->layout->pipeline == pipeline) {
        own.in_flight = before->in_flight;
        continue;
      }
      own.in_flight.resize(pipeline.chunks);
      if (!model_.training) continue;
      for (const Pass& pass : EarlyPasses(pipeline, 0, count, true)) {
        if (pass.kind != PassKind::kForward) break;
        ++own.in_flight[pipeline.ChunkOf(pass.stage)];
      }
    }
  });
  return runnable.all;
}

}  // namespace shardwright
