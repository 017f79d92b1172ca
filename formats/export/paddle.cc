#include "formats/export/paddle.h"

#include "base/status.h"
#include "formats/export/statements.h"
#include "formats/version.h"

namespace shardwright {
namespace {

using Annotations = v1::PaddleAnnotations;

Annotations::Tensor Annotate(const StatedTensor& tensor, const Mesh& mesh) {
  Annotations::Tensor out;
  out.set_name(tensor.name);
  out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  out.mutable_dims_mapping()->resize(out.shape_size(), -1);
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement& p = tensor.layout[axis];
    if (p.split()) out.set_dims_mapping(p.part.dim, axis);
    const char* whole = p.state == State::kPartial ? "Partial()" : "Replicate()";
    out.add_placements(p.split() ? absl::StrCat("Shard(", p.part.dim, ")") : whole);
  }
  for (const int64_t size : LocalShape(tensor.layout, tensor.shape, mesh)) {
    out.add_local_shape(size);
  }
  out.set_exact(tensor.exact);
  return out;
}

Annotations::ProcessMesh MeshOfStage(const StatedPlan& stated, int stage) {
  Annotations::ProcessMesh out;
  for (const int64_t size : stated.mesh.sizes) out.add_shape(static_cast<int32_t>(size));
  out.mutable_dim_names()->Assign(stated.mesh.names.begin(), stated.mesh.names.end());
  for (int64_t i = 0; i < stated.mesh.devices(); ++i) {
    out.add_process_ids(static_cast<int32_t>(stated.FirstDevice(stage) + i));
  }
  return out;
}

}  // namespace

absl::StatusOr<v1::PaddleAnnotations> ToPaddle(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const StatedPlan stated, StatePlan(plan, Dialect::kPaddle));
  Annotations out;
  out.set_format_version(kFormatVersion);
  *out.mutable_process_mesh() = MeshOfStage(stated, 0);
  for (int stage = 0; stage < plan.pipeline().stages_size(); ++stage) {
    *out.add_stage_meshes() = MeshOfStage(stated, stage);
  }
  out.set_micro_batches(std::max<int64_t>(plan.micro_batches(), 1));
  for (const auto& [given, tensor] : stated.parameters) {
    *(*out.add_parameters() = Annotate(tensor, stated.mesh)).mutable_stages() = given->stages();
  }
  for (const StatedOperator& op : stated.operators) {
    Annotations::Operator& own = *out.add_operators();
    own.set_name(op.name);
    own.set_stage(op.stage);
    own.set_recomputed(op.recomputed);
    for (const StatedTensor& input : op.inputs) *own.add_inputs() = Annotate(input, stated.mesh);
    for (const StatedTensor& output : op.outputs) {
      *own.add_outputs() = Annotate(output, stated.mesh);
    }
  }
  out.mutable_warnings()->Assign(stated.warnings.begin(), stated.warnings.end());
  return out;
}

}  // namespace shardwright
