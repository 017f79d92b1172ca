// What Megatron and torchtitan can run. The search for a trainer, the baselines that are named for
// them and the exports all ask here.
//
// A trainer *runs* a layout if it takes it, and trains the same job. It runs it *as estimated* if
// it also has every setting, so that the predicted time and memory are those of its launch.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "strategy/trainers/job_facts.h"

namespace shardwright {

enum class Trainer : uint8_t { kMegatron, kTorchtitan };

// Each is also the name of its usual runtime.
inline constexpr std::array<std::string_view, 2> kTrainerNames = {"megatron", "torchtitan"};

std::optional<Trainer> ParseTrainer(std::string_view name);  // In any letter case.
inline std::string_view NameOf(Trainer trainer) { return kTrainerNames[static_cast<int>(trainer)]; }

// Each error is bad input, and names the reason and the remedy.
// That it runs some layout of this job, with these settings, as estimated.
absl::Status CheckJob(Trainer trainer, const JobFacts& facts, const Execution& execution);
// That it runs the layout.
absl::Status CheckRuns(Trainer trainer, const JobFacts& facts, const LayoutSpec& spec,
                       const Execution& execution);
// That it runs the layout as estimated.
absl::Status CheckLayout(Trainer trainer, const JobFacts& facts, const LayoutSpec& spec,
                         const Execution& execution);

// Why a trainer will not do something; or nothing. A search meets millions, so the numbers take
// the places of $0 and $1 only in ToStatus().
struct Objection {
  explicit operator bool() const { return !text.empty(); }
  absl::Status ToStatus() const;

  std::string_view text;
  int64_t first = 0, second = 0;
};

// Of one kind of overlap, under one layout.
struct OverlapSupport {
  enum Kind : uint8_t { kMoot, kOptional, kNever, kAlways };

  bool possible() const { return kind == kOptional || kind == kAlways; }

  Kind kind = kMoot;
  std::string_view reason;  // For the last two.
};

struct OverlapSupports {
  Objection To(const Overlap& overlap) const;

  OverlapSupport tp, dp, ep, pp;
};

// The parts of those checks, so that a search can ask of a layout before all of it is chosen. A
// `split` is read only for its degrees, `sp` and `cp_mode`.
class TrainerRules {
 public:
  static const TrainerRules& Of(Trainer trainer);
  virtual ~TrainerRules() = default;

  // What it does not run.
  virtual Objection ToJob(const JobFacts& facts, const Execution& execution) const = 0;
  virtual Objection ToSplit(const JobFacts& facts, const LayoutSpec& split) const = 0;
  virtual Objection ToZero(const JobFacts& facts, const LayoutSpec& split, int zero) const = 0;
  virtual Objection ToPipeline(const Pipeline& pipeline, int64_t micro_batches) const = 0;
  virtual Objection ToSavers(const JobFacts& facts, const LayoutSpec& spec,
                             const Execution& execution) const = 0;

  // What it does not run as estimated.
  virtual Objection ToSettings(const JobFacts& facts, const Execution& execution) const = 0;
  virtual Objection ToSettingsOfSplit(const LayoutSpec& split,
                                      const Execution& execution) const = 0;
  virtual Objection ToEstimate(const JobFacts& facts, const LayoutSpec& spec,
                               const Execution& execution) const = 0;
  virtual OverlapSupports Overlaps(const JobFacts& facts, const LayoutSpec& spec,
                                   const Execution& execution) const = 0;

  // What a search tries beside none. The levels end with full.
  virtual std::vector<Recompute> Levels(const JobFacts& facts) const = 0;
  virtual std::vector<Offload> Offloads() const = 0;

  // All that depends on the layout, for CheckRuns and for CheckLayout.
  Objection ToRunning(const JobFacts& facts, const LayoutSpec& spec,
                      const Execution& execution) const;
  Objection ToLayout(const JobFacts& facts, const LayoutSpec& spec,
                     const Execution& execution) const;

 protected:
  // What the trainers have in common.
  static Objection ToAnyJob(const JobFacts& facts);
  static Objection ToUnevenShards(const JobFacts& facts, const LayoutSpec& split);
};

const TrainerRules& MegatronRules();
const TrainerRules& TorchtitanRules();

}  // namespace shardwright
