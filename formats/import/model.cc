#include "formats/import/model.h"

#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/hub/fetch.h"
#include "formats/import/python_capture.h"
#include "formats/import/readers.h"
#include "formats/io/file.h"
#include "formats/proto/graph.h"
#include "formats/proto/job.h"
#include "formats/proto/units.h"

namespace shardwright {
namespace {

struct ModelBytes {
  std::string bytes;
  std::string origin, commit;  // As in CaptureRequest.
};

absl::StatusOr<ModelBytes> BytesOfFile(const std::string& file) {
  SW_ASSIGN_OR_RETURN(std::string bytes, ReadFile(file));
  std::error_code error;
  return ModelBytes{std::move(bytes), std::filesystem::absolute(file, error).parent_path()};
}

absl::StatusOr<ModelBytes> BytesFromHub(const hub::Name& name, const ModelContext& context) {
  context.on_wait("fetching the config");
  absl::StatusOr<hub::Config> config = hub::FetchConfig(name);
  context.on_wait("");
  SW_RETURN_IF_ERROR(config.status());
  return ModelBytes{std::move(config->text), name.repository, std::move(config->commit)};
}

v1::JobOptions OptionsInForce(const v1::JobOptions& given, const v1::Plan* plan) {
  if (plan == nullptr) return given;
  v1::JobOptions options = WithDefaultsOf(*plan, given);
  options.set_trust_remote_code(given.trust_remote_code());
  return options;
}

absl::StatusOr<v1::Graph> CaptureModel(const ModelBytes& model, const v1::JobOptions& options,
                                       const ModelContext& context) {
  if (options.mtp() != 0) return absl::UnimplementedError("--mtp is only for a built-in type");
  SW_ASSIGN_OR_RETURN(const int64_t batch, BatchOf(options));
  if (batch == 0 && !context.assume_sizes) {
    return absl::UnimplementedError(
        "To capture it with transformers (`pip install torch transformers`), give --batch N, and "
        "--seq N if it takes a sequence");
  }
  CaptureRequest request{DecodeText(model.bytes), model.origin, model.commit, options,
                         context.assume_sizes};
  SW_ASSIGN_OR_RETURN(const ModelOptions checked, ModelOptionsFromProto(options));
  request.options.set_batch(batch);
  if (checked.float_type) request.options.set_dtype(DTypeName(*checked.float_type));
  if (const v1::Plan* plan = context.plan; plan != nullptr && plan->has_capture()) {
    if (!checked.float_type) request.options.set_dtype(plan->capture().dtype());
    if (options.seq() == plan->options().seq() && options.dims().empty()) {
      request.call = plan->capture();
    }
  }
  context.on_wait("capturing the model with transformers");
  const absl::StatusOr<std::string> json = CaptureInPython(request);
  context.on_wait("");
  SW_RETURN_IF_ERROR(json.status());
  return ParseModel(*json);
}

absl::StatusOr<LoadedModel> BuildModel(const absl::StatusOr<ModelBytes>& model,
                                       const v1::JobOptions& given, const ModelContext& context) {
  SW_RETURN_IF_ERROR(model.status());
  const v1::JobOptions options = OptionsInForce(given, context.plan);
  absl::StatusOr<v1::Graph> graph =
      ParseModel(model->bytes, options.mtp(), {options.dims().begin(), options.dims().end()});
  const absl::Status built_in = graph.status();
  if (absl::IsUnimplemented(built_in)) graph = CaptureModel(*model, options, context);
  if (absl::IsUnimplemented(graph.status())) {
    return BadInput(absl::StripSuffix(built_in.message(), "."), ". ", graph.status().message());
  }
  SW_RETURN_IF_ERROR(graph.status());
  if (given.mtp() != 0 && given.mtp() != graph->mtp()) {
    return BadInput("--mtp is ", given.mtp(), ", but the graph has ", graph->mtp(),
                    " such layers; only a config.json of a built-in type can be given them");
  }
  if (graph->has_source() && !model->commit.empty()) {
    graph->mutable_source()->set_hub_name(model->origin);
    graph->mutable_source()->set_revision(model->commit);
  }
  return LoadedModel{*std::move(graph), !built_in.ok()};
}

}  // namespace

void ClearCapturedOptions(v1::JobOptions& options) {
  if (RecipeOf(options.dtype()) == Recipe::kWide) options.clear_dtype();
  options.clear_dims();
}

absl::StatusOr<LoadedModel> LoadModel(const std::string& model, const v1::JobOptions& options,
                                      const ModelContext& context) {
  if (const std::optional<hub::Name> name = hub::ParseName(model, context.folder)) {
    return At(Printable(model), BuildModel(BytesFromHub(*name, context), options, context));
  }
  const std::string file = ModelFile(context.folder / model);
  return At(Printable(file), BuildModel(BytesOfFile(file), options, context));
}

}  // namespace shardwright
