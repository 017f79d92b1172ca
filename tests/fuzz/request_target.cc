// What a server does with the bytes of a call.
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "service/handlers/local_api.h"
#include "service/server/core/wire.h"
#include "tests/fuzz/findings.h"
#include "tests/fuzz/targets.h"

namespace shardwright::fuzz {
namespace {

namespace pb = google::protobuf;

struct Call {
  explicit Call(std::string_view input) {
    std::tie(name, request) =
        std::pair<std::string, std::string>(absl::StrSplit(input, absl::MaxSplits('\n', 1)));
    if (name == "StreamPlan") return;  // The server hands it on as Plan.
    method = v1::PlanRequest::descriptor()->file()->service(0)->FindMethodByName(name);
  }

  std::string name, request;
  const pb::MethodDescriptor* method = nullptr;
};

const pb::Message& KindOf(const pb::Descriptor* type) {
  return *pb::MessageFactory::generated_factory()->GetPrototype(type);
}

// Nothing if the bytes are no such message.
std::optional<std::string> MeaningOf(const pb::Descriptor* type, const std::string& bytes) {
  const std::unique_ptr<pb::Message> message(KindOf(type).New());
  return message->ParseFromString(bytes) ? std::optional(Encode(*message)) : std::nullopt;
}

}  // namespace

bool RunRequest(std::string_view input) {
  const Call call(input);
  if (call.method == nullptr) return false;
  const pb::Descriptor* type = call.method->input_type();
  std::string sorted = call.request;
  const std::string key = CallKey(*type, sorted);
  if (MeaningOf(type, sorted) != MeaningOf(type, call.request)) Report("sorting changes a request");
  if (CallKey(*type, sorted) != key) Report("a sorted request has another key");
  const absl::StatusOr<std::string> answer =
      Answer(call.name, sorted, BriefLimits(), [](Frame, const std::string&) {});
  if (!Accepted(answer)) return false;
  if (!MeaningOf(call.method->output_type(), *answer)) {
    Report("a response cannot be received:", call.name);
  }
  return true;
}

void ChangeRequest(Mutator& mutator, std::string& input) {
  Call call(input);
  if (call.method == nullptr) return mutator.ChangeBytes(input);
  mutator.ChangeEncoded(KindOf(call.method->input_type()), call.request);
  input = absl::StrCat(call.name, "\n", call.request);
}

}  // namespace shardwright::fuzz
