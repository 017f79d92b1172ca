#include "formats/proto/units.h"

#include <algorithm>

#include "base/status.h"
#include "formats/proto/cluster.h"

namespace shardwright {
namespace {

constexpr double kSecondsInDay = 86400, kHoursInDay = 24;
// Far above any real run, and low enough that every product of them is finite.
constexpr double kMostTokens = 1e24, kHighestPrice = 1e9;

bool TakesSeq(const Model& model, const v1::JobOptions& options) {
  return options.seq() > 0 &&
         std::ranges::count(model.caveats, Caveat::kNoSequence, &Caveat::kind) == 0;
}

// Where the graph has no symbol for it, it lies beside the batch in the first input of token ids,
// or else of embeddings. 0 if there is none.
int64_t SequenceLength(const Model& model, const v1::JobOptions& options) {
  if (TakesSeq(model, options)) return options.seq();
  // The input of a convolution has channels there.
  const bool convolves = std::ranges::any_of(
      model.rules, [](const Rule& rule) { return rule.traits.kernel == Kernel::kConvolution; });
  int64_t embedded = 0;
  for (const Tensor& input : model.graph.tensors) {
    if (input.role != Role::kInput || !input.batched() || input.batch_dim > 1) continue;
    const Shape& shape = input.type.shape;
    const bool ids = !IsFloat(input.type.dtype) && shape.size() == 2;
    if (!ids && (shape.size() != 3 || convolves)) continue;
    const int64_t length = shape[1 - input.batch_dim];
    if (ids && length > 1) return length;
    if (!ids && embedded == 0) embedded = length;
  }
  return embedded;
}

}  // namespace

absl::StatusOr<int64_t> BatchOf(const v1::JobOptions& options) {
  const int64_t tokens = options.batch_tokens();
  const int64_t seq = options.seq();
  if (options.batch() < 0 || seq < 0) return BadInput("batch and seq must be positive");
  if (tokens == 0) return options.batch();
  if (tokens < 0) return BadInput("--batch-tokens is ", tokens, "; give a positive count");
  if (options.batch() > 0) return BadInput("give --batch or --batch-tokens, not both");
  if (seq == 0) return BadInput("--batch-tokens needs --seq, the tokens in one sample");
  const int64_t batch = tokens / seq;
  if (tokens % seq == 0) return batch;
  const auto size = [&](int64_t samples) {
    return absl::StrCat(SaturatingProduct(samples, seq), " (--batch ", samples, ")");
  };
  return BadInput("--batch-tokens is ", tokens, ", which is no multiple of the sequence length ",
                  seq, "; give ", batch > 0 ? size(batch) + " or " : "", size(batch + 1));
}

absl::Status CheckPrice(std::string_view what, double price) {
  if (price >= 0 && price <= kHighestPrice) return absl::OkStatus();
  return BadInput(what, " is ", price, "; give dollars a device-hour, such as 2.5");
}

absl::Status CheckBudget(const v1::JobOptions& options) {
  if (const double tokens = options.tokens();
      tokens != 0 && !(tokens >= 1 && tokens <= kMostTokens)) {
    return BadInput("--tokens is ", tokens, "; give a count from 1 to ", kMostTokens,
                    ", such as 15T");
  }
  return CheckPrice("--price", options.price());
}

absl::Status CheckHasSequence(const Model& model, const v1::JobOptions& options) {
  if (options.tokens() == 0 && options.batch_tokens() == 0) return absl::OkStatus();
  const int64_t length = SequenceLength(model, options);
  if (options.batch_tokens() > 0 && length != options.seq()) {
    return BadInput("--batch-tokens needs the sequence of --seq, but the model's inputs have ",
                    length > 0 ? absl::StrCat("one of ", length) : "none", "; give --batch");
  }
  if (length > 0) return absl::OkStatus();
  return BadInput("--tokens needs a model whose inputs have a sequence, and this one's have none; ",
                  "leave it out, and the summary gives samples a second");
}

void AddUnits(const PreparedJob& job, const v1::JobOptions& options, v1::Cost& cost) {
  const double step = cost.step_seconds();
  if (!(step > 0)) return;
  double devices = 0;
  double peak = 0;  // As a multiple of what the model needs.
  for (const ClusterPart& part : job.Parts()) {
    devices += static_cast<double>(part.cluster.devices());
    const double alone = FlopsUtilisation(job.job().On(part.cluster), step);
    peak += alone > 0 ? 1 / alone : kInfinity;
  }
  cost.set_mfu(1 / peak);
  cost.set_samples_per_second(static_cast<double>(job.model.Batch()) / step);
  const double tokens_per_second =
      cost.samples_per_second() * static_cast<double>(SequenceLength(job.model, options));
  cost.set_tokens_per_second_per_device(tokens_per_second / devices);
  if (options.tokens() == 0 || tokens_per_second == 0) return;
  const double days = options.tokens() / tokens_per_second / kSecondsInDay;
  cost.set_training_days(days);
  if (options.price() > 0) {
    cost.set_training_dollars(days * kHoursInDay * devices * options.price());
  }
}

absl::Status InheritBudget(const v1::Plan& saved, const PreparedJob& job, v1::JobOptions& options) {
  const bool same_devices = job.mixed_parts.empty()
                                ? saved.cluster().device().name() == job.cluster.device.name
                                : saved.cluster().name() == PartsToProto(job.mixed_parts).name();
  if (options.price() == 0 && same_devices) options.set_price(saved.options().price());
  if (options.tokens() == 0 && SequenceLength(job.model, options) > 0) {
    options.set_tokens(saved.options().tokens());
  }
  return At("plan", CheckBudget(options));
}

}  // namespace shardwright
