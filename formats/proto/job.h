// Reads the graph, cluster and options of a request as a job, and writes the job into its plan.
#pragma once

#include "shardwright/v1/graph.pb.h"
#include "shardwright/v1/plan.pb.h"
#include "strategy/prepared_job.h"

namespace shardwright {

// With the runtime and the settings that a list such as --layout gives. Errors start with `place`.
absl::StatusOr<v1::JobOptions> WithSettingsOf(std::string_view list, const std::string& place,
                                              v1::JobOptions options);

// A plan's own job fills in what is not given, but for its budget and what belongs to its old
// cluster.
v1::JobOptions WithDefaultsOf(const v1::Plan& plan, const v1::JobOptions& given);

// Under the network and the runtime that the options give.
absl::StatusOr<Cluster> ClusterOfJob(const v1::Cluster& cluster, const v1::JobOptions& options);

// `like` spares preparing the model again. Only its memory and its uniform cluster's size may
// differ, and the result then has no calibration record.
absl::StatusOr<PreparedJob> JobFromProto(const v1::Graph& graph, const v1::Cluster& cluster,
                                         const v1::JobOptions& options,
                                         const PreparedJob* like = nullptr);

// Adds what a plan says of its job: the graph, the options, the units, the accuracy, the capture,
// and the job's warnings, followed by `more`. Its layouts get the job's settings, and any runtime
// that `list` names, so that each can take that list's place.
void AddJob(const PreparedJob& job, const v1::Graph& graph, const v1::JobOptions& options,
            std::string_view list, const Warnings& more, v1::Plan& plan);

v1::Accuracy AccuracyToProto(const PreparedJob& job, Cluster cluster, const v1::Plan& plan);

}  // namespace shardwright
