#include "formats/text/warnings.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "formats/text/plan_terms.h"

namespace shardwright {
namespace {

std::string DescribeCaveat(const Caveat& caveat) {
  const std::string subject = Quote(caveat.subject);
  const std::string operators = " (" + QuoteList(caveat.names, 3) + ")";
  constexpr std::string_view kOnePass =
      "on every device, and estimated as one pass over its operands";
  switch (caveat.kind) {
    case Caveat::kAssumedSize:
      return absl::StrCat("assumed ", subject, " = ", caveat.size);
    case Caveat::kPastAdvisedSize:
      return absl::StrCat(subject, " = ", caveat.size, " is past the model's maximum of ",
                          caveat.limit, "; planned all the same");
    case Caveat::kNoSequence:
      return "--seq is ignored: the model has no symbolic sequence dimension";
    case Caveat::kAssumedF32:
      return "assumed dtype f32 for " + QuoteList(caveat.names, 4);
    case Caveat::kDeadOperators:
      return "left out operators that no output depends on: " + QuoteList(caveat.names, 4);
    case Caveat::kUnknownType:
      return absl::StrCat("unknown operator type ", subject, operators, " is replicated ",
                          kOnePass);
    case Caveat::kOwnRule:
      return absl::StrCat(
          "operator type ", subject, operators,
          " is split as its own rule says, and its cost is assumed from that rule alone");
    case Caveat::kControlFlow:
      return absl::StrCat("control flow", operators, " is replicated as a unit ", kOnePass,
                          ", whatever its body does");
    case Caveat::kIgnoredAttribute:
      return absl::StrCat("ignored the attribute ", Quote(caveat.attribute), " of ", caveat.subject,
                          operators);
    case Caveat::kEvenRouting:
      break;
  }
  return "assumed that tokens spread evenly over the experts; an uneven router takes more time and "
         "memory, and --expert-imbalance states how uneven";
}

std::string DescribeAssumption(const Assumption& assumption, const Cluster& cluster) {
  const Level& level = cluster.levels[assumption.level];
  switch (assumption.kind) {
    case Assumption::kEfficiencies:
      return cluster.device.name +
             " has a data sheet but no kernel timings; its efficiencies are assumed";
    case Assumption::kDeviceConstants:
      return absl::StrCat("device ", Quote(cluster.device.name), ": assumed typical values for ",
                          absl::StrJoin(assumption.fields, ", "));
    case Assumption::kBandwidth:
      return absl::StrCat("assumed a network of ", level.link.bytes_per_second * 8 / 1e9,
                          " Gbit/s a device; --nic-gbps or a cluster file gives yours");
    case Assumption::kOneFastLink:
      return absl::StrCat("assumed that all ", level.size,
                          " devices of a node share its fast link; ",
                          "for several nodes, write NODESxPER_NODExDEVICE");
    case Assumption::kDomains:
      return absl::StrCat("assumed ", cluster.Tiers()[1].size, " NVLink domains of ",
                          cluster.Tiers()[0].size, " devices each, the largest that share the ",
                          level.size, " nodes equally");
    case Assumption::kLatency:
      break;
  }
  return absl::StrCat("level ", Quote(level.name), ": assumed a latency of ",
                      FormatSeconds(level.link.latency_seconds));
}

std::string DescribeCause(const Distance::Cause& cause) {
  if (cause.kind == Distance::kConstantChanged) return cause.subject + " changed";
  if (cause.kind == Distance::kUntimedDevice) return "a device that was not timed";
  if (cause.kind == Distance::kInference) return "inference";
  if (cause.kind == Distance::kUnknownOperators) return "operators whose cost is unknown";
  if (cause.kind == Distance::kFrozenWeights) return "frozen weights";
  if (cause.kind == Distance::kQuantizedWeights) return "quantised weights";
  if (cause.kind == Distance::kOtherOptimizer) return "an optimizer that was not timed";
  if (cause.kind == Distance::kOtherModel) return "a kind of model that was not timed";
  if (cause.kind == Distance::kOtherSetting) return "a setting that was not timed";
  const std::string times = absl::StrFormat("%.1f times", cause.times);
  return absl::StrCat(cause.subject, " ", times == "1.0 times" ? "just" : times,
                      cause.kind == Distance::kAbove ? " above" : " below", " theirs");
}

std::string DescribeEvidence(const Accuracy& accuracy, const Cluster& cluster) {
  const std::string& runtime = cluster.runtime.name;
  const char* from = accuracy.steps_prevail ? "from " : "mostly assumed, with ";
  switch (accuracy.basis) {
    case Accuracy::kPublishedSteps:
      if (accuracy.cross_validated) {
        return absl::StrCat(from, accuracy.steps, " real steps of ", runtime,
                            ", each model on each device left out of the fit in turn");
      }
      return absl::StrCat(from, accuracy.steps, " real steps of ", runtime, " on ",
                          cluster.device.profile, " that were not fitted");
    case Accuracy::kCalibratedSteps:
      return absl::StrCat(from, "the ", accuracy.steps,
                          " steps that the cluster was calibrated on");
    case Accuracy::kNoInferenceMeasured:
      return "assumed, since no inference was measured";
    case Accuracy::kFewJobsCalibrated:
      return absl::StrCat("assumed, since the cluster was calibrated on fewer than ",
                          kFewestCalibratedJobs, " distinct jobs");
    case Accuracy::kOtherDeviceCalibrated:
      return absl::StrCat("assumed, since ", runtime, " was calibrated on other devices than ",
                          cluster.device.name);
    case Accuracy::kNoStepMeasured:
      break;
  }
  return absl::StrCat("assumed, since no step of ", runtime, " on ", cluster.device.name,
                      " was measured; `calibrate` measures it");
}

}  // namespace

Warnings WarningsOf(const Model& model) {
  Warnings warnings = model.warnings;
  std::ranges::transform(model.caveats, std::back_inserter(warnings), DescribeCaveat);
  return warnings;
}

Warnings WarningsOf(const Cluster& cluster) {
  Warnings warnings = cluster.warnings;
  for (const Assumption& each : cluster.assumptions) {
    warnings.push_back(DescribeAssumption(each, cluster));
  }
  return warnings;
}

Warnings WarningsOf(const Job& job) {
  Warnings warnings = WarningsOf(job.model);
  std::ranges::move(WarningsOf(job.cluster), std::back_inserter(warnings));
  const Device& device = job.cluster.device;
  if (job.memory_limit_bytes > device.memory_bytes) {
    warnings.push_back(absl::StrCat("the memory limit of ", FormatBytes(job.memory_limit_bytes),
                                    " is more than the ", FormatBytes(device.memory_bytes),
                                    " that the device has"));
  }
  const auto is_narrow = [](const Rule& rule) { return rule.traits.recipe != Recipe::kWide; };
  if (const Recipe recipe = job.execution().recipe;
      recipe != Recipe::kWide && std::ranges::none_of(job.model.rules, is_narrow)) {
    warnings.push_back(
        absl::StrCat("--dtype ", FactsOf(recipe).name, " changes nothing: but for ",
                     "the head, no linear layer has sizes that are multiples of 16"));
  }
  const auto is_chunked = [](const Rule& rule) { return rule.operands[0].chunked; };
  if (job.execution().linear_loss && std::ranges::none_of(job.model.rules, is_chunked)) {
    warnings.emplace_back(
        "fused_loss=1 keeps the whole scores: no cross-entropy is the only reader of a linear "
        "layer's result. The model may return its logits, or use them for more than its loss");
  }
  const auto is_bf16 = [](const Tensor& tensor) { return tensor.type.dtype == DType::kBF16; };
  if (!job.cluster.has_bf16 && std::ranges::any_of(job.model.graph.tensors, is_bf16)) {
    warnings.push_back(device.name +
                       " has no bf16, which is modelled as f16; train with --dtype f16");
  }
  return warnings;
}

Warnings WarningsOf(const SearchCaveats& caveats) {
  Warnings warnings;
  const auto warn = [&](const auto&... pieces) { warnings.push_back(absl::StrCat(pieces...)); };
  constexpr std::string_view kBestSoFar = "; this is the best plan so far";
  if (caveats.stopped == StopReason::kDeadline) {
    warn("the time limit stopped the search", kBestSoFar);
  }
  if (caveats.stopped == StopReason::kHurried) warn(kHurried, kBestSoFar);
  if (caveats.stopped == StopReason::kCancelled) warn(kInterrupted, kBestSoFar);
  for (const IdleAxis& axis : caveats.idle_axes) {
    warn(Describe(axis), "; no plan that was searched is faster for using them");
  }
  if (!caveats.micro_batching.ok()) {
    warn("the batch cannot run as micro-batches: ", caveats.micro_batching.message());
  }
  if (caveats.host_bound) {
    warn("the step waits for its host to launch kernels; ",
         "more work for each device would use it better");
  }
  if (caveats.unreached_layouts > 0) {
    warn(caveats.unreached_layouts, " conventional layouts were not reached, so a baseline may ",
         "not be the best of its kind; `plan --full-sweep` evaluates them all");
  }
  if (!caveats.skipped_meshes.empty()) {
    warn("the meshes ", QuoteList(caveats.skipped_meshes, 4),
         " are too large to search for this model");
  }
  if (caveats.gap_left_open) {
    warn("the graph is too wide for exact search on some meshes, ",
         "and the work budget ended before the gap closed");
  }
  const auto warn_of_runs = [&](std::string_view how, std::optional<int> runs) {
    if (!runs) return;
    warn("the search and its bound cover the plans in which ", how, " as at most ", *runs,
         " runs of adjacent ones");
  };
  warn_of_runs("each operator treats the mesh's axes", caveats.operator_runs);
  warn_of_runs("the mesh's axes act", caveats.mesh_runs);
  return warnings;
}

Warnings WarningsOf(const LinkEvidence& link) {
  Warnings warnings;
  const std::string_view place = link.between_nodes ? "between nodes" : "in a node";
  const double rate = link.gigabytes_per_second;
  if (!link.shows_bandwidth) {
    warnings.push_back(absl::StrFormat(
        "no collective %s is large enough to show the bandwidth, so it stays at %.4g GB/s a "
        "device; time sizes up to 1 GB",
        place, rate));
  }
  if (link.devices_used < link.node_size) {
    warnings.push_back(absl::StrFormat(
        "a test between nodes used %d of a node's %d devices; assumed a network card for each "
        "device. Give `nvidia-smi topo -m`, which counts the cards, or a test on all the devices",
        link.devices_used, link.node_size));
  }
  if (!link.shows_latency) {
    warnings.push_back(absl::StrFormat(
        "no collective %s is small enough to show the latency, so it was not fitted; time sizes "
        "from 1 KB",
        place));
  }
  if (link.excess > 0) {
    warnings.push_back(absl::StrFormat(
        "collectives %s reach %.3g GB/s (%.0f Gbit/s) a device, but the stated bandwidth is %.3g "
        "GB/s; correct it, or leave it out to have it fitted",
        place, link.excess * rate, 8 * link.excess * rate, rate));
  }
  return warnings;
}

std::string Describe(const IdleAxis& axis) {
  const std::string degree = absl::StrCat(axis.name, "=", axis.size);
  if (!axis.op) {
    return degree + " splits no matrix product, so its devices repeat each other's work";
  }
  return absl::StrCat(degree, " leaves devices idle: only ", axis.busy, " have a share of ",
                      Quote(*axis.op));
}

std::string Describe(Inexpressible part) {
  constexpr std::array kParts = {"a split of an inner factor", "an input that is a partial sum",
                                 "an uneven split", "two mesh axes on one dimension"};
  return kParts[static_cast<int>(part)];
}

std::string Describe(const WhatIf& what_if) {
  if (what_if.change == WhatIf::kFasterDevices) return "devices twice as fast";
  if (what_if.change == WhatIf::kFasterHost) return "a host twice as fast";
  if (what_if.change == WhatIf::kLargerBatch) return "twice the batch (time for half of it)";
  return absl::StrCat("the link ", Quote(what_if.link), " twice as fast");
}

std::string DescribeBasis(const Accuracy& accuracy, const Cluster& cluster) {
  return DescribeEvidence(accuracy, cluster) +
         (accuracy.raised_by ? "; more for " + DescribeCause(*accuracy.raised_by) : "");
}

std::string DescribeIdleDevices(const v1::Plan& plan) {
  return absl::StrCat("the plan runs on ", plan.devices(), " of the cluster's ",
                      plan.devices() + plan.allocation().idle_devices(),
                      " devices, so launch that many ranks; devices=all uses every one");
}

std::string DescribeMoreMemory(int64_t bytes) { return "twice the memory (" + Bytes(bytes) + ")"; }

std::string DescribeIgnoredAttribute(std::string_view name) {
  return "ignored the attribute " + Quote(name);
}

std::string DescribeFusedAway(std::string_view into) {
  return "these are its strategies alone; a plan fuses it into " + Quote(into);
}

std::string DescribeShortTrace(int64_t micro_batches, int64_t all) {
  return absl::StrCat("the trace has ", micro_batches, " of the ", all,
                      " micro-batches; the others repeat the middle");
}

std::string DescribeForbiddenCosts(int count) {
  return absl::StrCat("the answer pays the forbidden cost of 10^18 at ", count,
                      " of its nodes and edges");
}

std::string DescribeSkippedNodes(int64_t nodes, const absl::Status& cause) {
  return absl::StrCat("on ", nodes, " nodes, ", cause.message());
}

std::string DescribeEarlyAnswer(const std::optional<std::string>& server_error) {
  return absl::StrCat(server_error ? "the server broke off: " + *server_error : kInterrupted,
                      "; this is the best answer so far");
}

std::string DescribeChangedCost(const v1::Cost& saved, const v1::Cost& now) {
  const auto brief = [](const v1::Cost& cost) {
    return absl::StrCat(FormatSeconds(cost.step_seconds()), " in ", Bytes(cost.peak_memory_bytes()),
                        " of ", Bytes(cost.memory_limit_bytes()));
  };
  return absl::StrCat("the plan states ", brief(saved), ", but this release estimates it at ",
                      brief(now), ": it was edited, or made under another cost model");
}

}  // namespace shardwright
