#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "formats/io/digest.h"
#include "service/server/core/wire.h"

namespace shardwright {
namespace {

using google::protobuf::Descriptor;

constexpr size_t kMostSortedEntries = 4096;  // A longer map is sorted in runs.

struct Entry {
  std::string_view key, whole;
};

std::string_view KeyOf(std::string_view entry, bool delimited) {
  std::string_view key;
  while (const std::optional<WireField> field = TakeField(entry)) {
    if (field->number == 1 && field->delimited == delimited) key = field->value;
  }
  return key;
}

// The entries adjoin. Of two with one key the later counts, so their order is kept.
void SortRun(std::vector<Entry>& run, std::string& request) {
  if (!std::ranges::is_sorted(run, {}, &Entry::key)) {
    const auto start = run[0].whole.data() - request.data();
    std::ranges::stable_sort(run, {}, &Entry::key);
    std::string sorted;
    for (const Entry& entry : run) sorted += entry.whole;
    std::ranges::copy(sorted, request.begin() + start);
  }
  run.clear();
}

void SortMaps(const Descriptor& type, std::string_view part, std::string& request, int depth) {
  if (depth > kMaxNesting) return;
  std::vector<Entry> run;
  int number = 0;
  while (const std::optional<WireField> field = TakeField(part)) {
    if (field->number != number || !field->delimited || run.size() == kMostSortedEntries) {
      SortRun(run, request);
    }
    number = field->number;
    const auto* known = field->delimited ? type.FindFieldByNumber(number) : nullptr;
    const Descriptor* inner = known != nullptr ? known->message_type() : nullptr;
    if (inner == nullptr) continue;
    SortMaps(*inner, field->value, request, depth + 1);
    if (!known->is_map()) continue;
    const bool text = inner->map_key()->type() == google::protobuf::FieldDescriptor::TYPE_STRING;
    run.push_back({KeyOf(field->value, text), field->whole});
  }
  SortRun(run, request);
}

}  // namespace

std::string CallKey(const Descriptor& type, std::string& request) {
  SortMaps(type, request, request, 0);
  return absl::StrCat(Digest(request), type.name());
}

}  // namespace shardwright
