#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/onnx/functions.h"
#include "formats/import/onnx/import.h"
#include "formats/import/onnx/tensors.h"

namespace shardwright {

absl::StatusOr<onnx::ModelProto> ParseOnnx(std::string_view bytes) {
  if (!LooksLikeOnnx(bytes)) return BadInput("this is not an ONNX file");
  onnx::ModelProto model;
  if (!model.ParseFromString(bytes) || !model.has_graph() ||
      (model.ir_version() >= 3 && model.opset_import().empty())) {
    return BadInput("this ONNX file is cut off or damaged, or is nested past the limit of ",
                    kMaxNesting);
  }
  if (model.graph().node_size() > kMaxOperators) {
    return BadInput("the graph has ", model.graph().node_size(), " operators; the limit is ",
                    FormatCount(kMaxOperators));
  }
  for (const onnx::SparseTensorProto& sparse : model.graph().sparse_initializer()) {
    *model.mutable_graph()->add_initializer() = AsDense(sparse);
  }
  model.mutable_graph()->clear_sparse_initializer();
  SW_RETURN_IF_ERROR(InlineFunctions(model));
  return model;
}

}  // namespace shardwright
