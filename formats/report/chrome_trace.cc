#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "formats/report/report.h"
#include "formats/text/plan_terms.h"

namespace shardwright {

std::string ToChromeTrace(const v1::Plan& plan, const StepEvents& step_events) {
  constexpr double kMicroseconds = 1e6;
  // By Span::Kind. Events of one thread must not overlap, so each kind of transfer has its own.
  constexpr std::array kNames = {"forward",        "backward",         "update",
                                 "gather weights", "reduce gradients", "send"};
  constexpr std::array kThreads = {0, 0, 0, 1, 2, 3};
  constexpr std::array kThreadNames = {"device", "gathers", "reductions", "sends"};
  std::string events;
  const auto next = [&] {
    events += events.empty() ? "\n" : ",\n";
    return &events;
  };
  for (int rank = 0; rank < Ranks(plan); ++rank) {
    absl::StrAppendFormat(next(),
                          R"({"ph":"M","name":"process_name","pid":%d,"args":{"name":"rank %d"}})",
                          rank, rank);
    for (size_t thread = 0; thread < kThreadNames.size(); ++thread) {
      absl::StrAppendFormat(
          next(), R"({"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":"%s"}})", rank,
          thread, kThreadNames[thread]);
    }
  }
  std::vector<double> sent_until(Ranks(plan));
  int64_t sends = 0;
  for (const Span& span : step_events.spans) {
    std::string args;
    if (span.stage >= 0) absl::StrAppendFormat(&args, R"("stage":%d)", span.stage);
    if (span.micro_batch >= 0) {
      absl::StrAppendFormat(&args, R"(,"micro_batch":%d)", span.micro_batch);
    }
    if (span.kind <= Span::kBackward) {
      absl::StrAppendFormat(&args, R"(,"exposed_communication_share":%.4f)",
                            step_events.FractionsOf(span).waiting);
    }
    const std::string common = absl::StrFormat(
        R"("name":"%s","cat":"%s","pid":%d,"tid":%d)", kNames[span.kind],
        span.kind <= Span::kUpdate ? "compute" : "communication", span.rank, kThreads[span.kind]);
    const double start = span.start * kMicroseconds;
    const double end = span.end * kMicroseconds;
    if (span.kind == Span::kSend && span.start < std::exchange(sent_until[span.rank], span.end)) {
      // It overlaps the send before it, which only an asynchronous event may.
      absl::StrAppendFormat(next(), R"({"ph":"b",%s,"id":%d,"ts":%.3f,"args":{%s}})", common,
                            ++sends, start, args);
      absl::StrAppendFormat(next(), R"({"ph":"e",%s,"id":%d,"ts":%.3f})", common, sends, end);
      continue;
    }
    const auto rounded = [](double time) { return std::round(time * 1000) / 1000; };
    absl::StrAppendFormat(next(), R"({"ph":"X",%s,"ts":%.3f,"dur":%.3f,"args":{%s}})", common,
                          rounded(start), rounded(end) - rounded(start), args);
  }
  const auto kinds = MemoryKinds(plan.cost().memory());
  for (const StepEvents::Sample& sample : step_events.memory) {
    absl::StrAppendFormat(next(), R"({"ph":"C","name":"bytes","pid":%d,"ts":%.3f,"args":{)",
                          step_events.fullest_rank, sample.start * kMicroseconds);
    for (size_t kind = 0; kind < kinds.size(); ++kind) {
      absl::StrAppendFormat(&events, R"(%s"%s":%.0f)", kind > 0 ? "," : "", kinds[kind].first,
                            sample.bytes.bytes[kind]);
    }
    events += "}}";
  }
  return absl::StrFormat("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[%s\n]}\n", events);
}

}  // namespace shardwright
