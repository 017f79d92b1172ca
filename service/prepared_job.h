// The graph, cluster and options of a request, checked and made ready.
#pragma once

#include "costmodel/job.h"
#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

// With `use_examples`, an unbound dimension takes the graph's example size, if it has one.
absl::StatusOr<Model> PrepareModel(const v1::Graph& graph, const v1::JobOptions& options,
                                   bool use_examples);

// With the runtime that a list such as --layout names, if any. Errors start with `place`.
absl::StatusOr<v1::JobOptions> WithRuntimeOf(std::string_view list, const std::string& place,
                                             v1::JobOptions options);

// A plan's own job fills in what is not given, but for what belongs to its old cluster.
v1::JobOptions WithDefaultsOf(const v1::Plan& plan, const v1::JobOptions& given);

struct PreparedJob {
  // `like` spares preparing the model again. Only its memory and its cluster's size may differ.
  static absl::StatusOr<PreparedJob> From(const v1::Graph& graph, const v1::Cluster& cluster,
                                          const v1::JobOptions& options,
                                          const PreparedJob* like = nullptr);

  // Valid while this object stays where it is.
  Job job() const { return {model, cluster, optimizer, memory_limit_bytes, overlap}; }

  // Adds what a plan says of its job: the graph, the options, the capture, and the warnings.
  void Describe(const v1::Graph& graph, const v1::JobOptions& options, v1::Plan& plan) const;

  Model model;
  Cluster cluster;
  Optimizer optimizer;
  double memory_limit_bytes;
  bool overlap;
  v1::Calibration calibration;
  Warnings warnings;  // The model's and the cluster's too.
};

}  // namespace shardwright
