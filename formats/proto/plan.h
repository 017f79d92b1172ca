// Writes plans as protos.
#pragma once

#include <vector>

#include "costmodel/kernels/comp_op_cost.h"
#include "shardwright/v1/operator.pb.h"
#include "shardwright/v1/plan.pb.h"
#include "strategy/planner.h"

namespace shardwright {

// All but the options, the warnings and the search. The status says only whether it fits. The job
// has the whole batch.
v1::Plan PlanToProto(const Job& job, const EvaluatedSharding& evaluated,
                     const std::vector<Baseline>& baselines);

// Adds the search's status, bounds and counts, apart from its time.
void AddSearch(const PlannerResult& result, v1::Plan& plan);

v1::Collective::Kind KindToProto(CollectiveKind kind);
v1::PassCost PassToProto(const CompOpCost::Pass& pass);
v1::Mesh MeshToProto(const Mesh& mesh);
v1::Mesh WholeMeshToProto(const Sharding& sharding);  // With the pipeline's axis, if it has one.
v1::Cost CostToProto(const Job& job, const EvaluatedSharding& evaluated);
v1::TensorLayout LayoutToProto(const Tensor& tensor, const Layout& layout, const Mesh& mesh);

}  // namespace shardwright
