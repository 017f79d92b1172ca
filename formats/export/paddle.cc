#include "base/status.h"
#include "formats/export/annotations.h"
#include "formats/export/exporters.h"
#include "formats/proto/version.h"
#include "formats/text/warnings.h"

namespace shardwright {
namespace {

v1::PaddleAnnotations::Tensor PaddleTensor(const AnnotatedTensor& tensor, const Mesh& mesh) {
  v1::PaddleAnnotations::Tensor out;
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

v1::PaddleAnnotations::ProcessMesh MeshOfStage(const AnnotatedPlan& annotations, int stage) {
  v1::PaddleAnnotations::ProcessMesh out;
  for (const int64_t size : annotations.mesh.sizes) out.add_shape(static_cast<int32_t>(size));
  out.mutable_dim_names()->Assign(annotations.mesh.names.begin(), annotations.mesh.names.end());
  for (int64_t i = 0; i < annotations.mesh.devices(); ++i) {
    out.add_process_ids(static_cast<int32_t>(annotations.FirstDevice(stage) + i));
  }
  return out;
}

}  // namespace

absl::StatusOr<v1::PaddleAnnotations> ToPaddle(const v1::Plan& plan) {
  SW_ASSIGN_OR_RETURN(const AnnotatedPlan annotations,
                      AnnotatePlan(plan, TargetFramework::kPaddle));
  v1::PaddleAnnotations out;
  out.set_format_version(kFormatVersion);
  *out.mutable_process_mesh() = MeshOfStage(annotations, 0);
  for (int stage = 0; stage < plan.pipeline().stages_size(); ++stage) {
    *out.add_stage_meshes() = MeshOfStage(annotations, stage);
  }
  out.set_micro_batches(std::max<int64_t>(plan.micro_batches(), 1));
  for (const auto& [given, tensor] : annotations.parameters) {
    *(*out.add_parameters() = PaddleTensor(tensor, annotations.mesh)).mutable_stages() =
        given->stages();
  }
  for (const AnnotatedOperator& op : annotations.operators) {
    WriteOperator(op, annotations.mesh, PaddleTensor, *out.add_operators());
  }
  AddWarnings(annotations.warnings, out);
  return out;
}

}  // namespace shardwright
