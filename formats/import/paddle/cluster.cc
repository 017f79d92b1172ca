#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "base/limits.h"
#include "base/status.h"
#include "costmodel/hardware/device.h"
#include "costmodel/profiles/devices.h"
#include "formats/import/paddle/import.h"
#include "formats/io/json_fields.h"

namespace shardwright {
namespace {

using google::protobuf::Value;

// Paddle's bandwidth for two devices with no link between them.
constexpr double kUnlinkedGigabytesPerSecond = 24;
// About that of a V100 and of an H100, for each fp32 TFLOP/s. The file does not give it.
constexpr double kMemoryGigabytesPerTeraflop = 55;

struct Accelerator {
  std::string model;
  double gib, f32_teraflops, f16_teraflops;  // 0 where the file is silent.

  auto operator<=>(const Accelerator&) const = default;
};

struct Member {
  int machine;
  bool accelerator, card;
};

struct LinkSpeed {
  double gigabytes_per_second, microseconds;
};

// 0 if it is absent.
absl::StatusOr<double> Measure(const Value& owner, std::string_view key) {
  const Value& value = FieldOf(owner, key);
  if (value.kind_case() == Value::KIND_NOT_SET || value.has_null_value()) return 0;
  const std::optional<double> number = NumberOf(value);
  if (number && std::isfinite(*number) && *number >= 0) return *number;
  return BadInput(key, " is ", number ? absl::StrCat(*number) : Quote(value.string_value()),
                  "; give a number that is not negative");
}

class ClusterImporter {
 public:
  absl::StatusOr<v1::Cluster> Run(const google::protobuf::Struct& json) && {
    const auto& machines = ItemsOf(FieldOf(json, "machines"));
    counts_.resize(machines.size());
    for (const bool links : {false, true}) {
      const std::string_view key = links ? "links" : "devices";
      for (int m = 0; m < machines.size(); ++m) {
        for (int i = 0; const Value& item : ItemsOf(FieldOf(machines[m], key))) {
          SW_RETURN_IF_ERROR(At(absl::StrCat("machines[", m, "].", key, "[", i++, "]"),
                                links ? AddLink(item) : AddDevice(item, m)));
        }
      }
    }
    SW_RETURN_IF_ERROR(CheckCounts());
    SW_RETURN_IF_ERROR(SetDevice());
    const Value& latencies = FieldOf(json, "alpha_latency");
    AddLevel(counts_[0], false, latencies);
    if (counts_.size() > 1) AddLevel(std::ssize(counts_), true, latencies);
    return std::move(to_);
  }

 private:
  absl::Status AddDevice(const Value& device, int machine) {
    const std::string type = Keyword(FieldOf(device, "type").string_value());
    const std::optional<double> id = NumberOf(FieldOf(device, "global_id"));
    if (!id) return BadInput("it needs a global_id");
    const bool accelerator = !type.empty() && type != "cpu" && type != "nic" && type != "unknown";
    if (!members_.emplace(SaturatingCast(*id), Member{machine, accelerator, type == "nic"})
             .second) {
      return BadInput("the global_id ", *id, " is given twice");
    }
    if (!accelerator) return absl::OkStatus();
    ++counts_[machine];
    SW_ASSIGN_OR_RETURN(const double gib, Measure(device, "memory"));
    SW_ASSIGN_OR_RETURN(const double single, Measure(device, "sp_gflops"));
    SW_ASSIGN_OR_RETURN(const double half, Measure(device, "hp_gflops"));
    const std::string model =
        Printable(absl::StripAsciiWhitespace(FieldOf(device, "model").string_value()));
    kinds_.insert({model, gib, single / 1000, half / 1000});
    return absl::OkStatus();
  }

  absl::Status AddLink(const Value& link) {
    std::array<int64_t, 2> ends = {};
    for (const int side : {0, 1}) {
      const std::string_view key = side == 0 ? "source_global_id" : "target_global_id";
      const std::optional<double> id = NumberOf(FieldOf(link, key));
      ends[side] = SaturatingCast(id.value_or(0));
      if (!id || !members_.contains(ends[side])) {
        return BadInput(key, id ? absl::StrCat(" ", *id) : "", " is no device's global_id");
      }
    }
    SW_ASSIGN_OR_RETURN(const double bandwidth, Measure(link, "bandwidth"));
    SW_ASSIGN_OR_RETURN(const double latency, Measure(link, "latency"));
    if (bandwidth > 0 && ends[0] != ends[1]) speeds_[{ends[0], ends[1]}] = {bandwidth, latency};
    return absl::OkStatus();
  }

  absl::Status CheckCounts() const {
    if (kinds_.empty()) {
      return BadInput("this Paddle cluster has no accelerator: no device has the type GPU, XPU, ",
                      "DCU or NPU");
    }
    for (size_t m = 0; m < counts_.size(); ++m) {
      if (counts_[m] == counts_[0]) continue;
      return BadInput("machines[", m, "] has ", counts_[m], " accelerators, but machines[0] has ",
                      counts_[0], "; every machine needs the same number");
    }
    return absl::OkStatus();
  }

  // Every device waits for the slowest, and a plan must fit the smallest.
  absl::Status SetDevice() {
    Accelerator own = std::ranges::min(kinds_, {}, &Accelerator::f32_teraflops);
    for (const Accelerator& other : kinds_) own.gib = std::min(own.gib, other.gib);
    if (kinds_.size() > 1) {
      to_.add_warnings("the accelerators differ, so all are taken to be as slow as " +
                       Quote(own.model) + ", with the least memory of any");
    }
    v1::Device& device = *to_.mutable_device();
    const KnownDevice* known = FindProduct(absl::StrCat(own.model, " ", own.gib, "GB"));
    device.set_name(known == nullptr ? own.model : known->device.name);
    if (own.gib > 0) device.set_memory_gib(own.gib);
    if (own.f32_teraflops > 0) device.set_f32_teraflops(own.f32_teraflops);
    if (own.f16_teraflops > 0) device.set_f16_teraflops(own.f16_teraflops);
    if (known != nullptr) return absl::OkStatus();
    if (own.gib == 0 || own.f32_teraflops == 0) {
      return BadInput("the model ", Quote(own.model),
                      " is not a known one, so it needs memory and sp_gflops");
    }
    device.set_memory_gigabytes_per_second(kMemoryGigabytesPerTeraflop * own.f32_teraflops);
    to_.add_warnings(absl::StrCat("device ", Quote(own.model), ": assumed that its memory gives ",
                                  device.memory_gigabytes_per_second(), " GB/s"));
    return absl::OkStatus();
  }

  // The slowest link between two accelerators of a machine.
  LinkSpeed WithinMachines() {
    LinkSpeed slowest{kInfinity, 0};
    double fastest = 0;
    int64_t count = 0;
    for (const auto& [ends, speed] : speeds_) {
      const Member& from = members_.at(ends.first);
      const Member& to = members_.at(ends.second);
      if (from.machine != to.machine || !from.accelerator || !to.accelerator) continue;
      slowest = {std::min(slowest.gigabytes_per_second, speed.gigabytes_per_second),
                 std::max(slowest.microseconds, speed.microseconds)};
      fastest = std::max(fastest, speed.gigabytes_per_second);
      ++count;
    }
    const bool missing = count < std::ssize(counts_) * counts_[0] * (counts_[0] - 1);
    if (missing || count == 0) {
      slowest.gigabytes_per_second =
          std::min(slowest.gigabytes_per_second, kUnlinkedGigabytesPerSecond);
    }
    if (missing || fastest > slowest.gigabytes_per_second) {
      to_.add_warnings(absl::StrCat(missing ? "some accelerators of a machine have no link"
                                            : "the links within a machine differ",
                                    ", so all are taken to give ", slowest.gigabytes_per_second,
                                    " GB/s"));
    }
    return slowest;
  }

  // What the worst connected machine can send: the slowest link of each of its cards, added up. A
  // machine whose links do not start at cards is taken to have one.
  LinkSpeed BetweenMachines() {
    std::vector<std::map<int64_t, double>> cards(counts_.size());
    LinkSpeed worst{kInfinity, 0};
    for (const auto& [ends, speed] : speeds_) {
      const Member& from = members_.at(ends.first);
      if (from.machine == members_.at(ends.second).machine) continue;
      double& own =
          cards[from.machine].try_emplace(from.card ? ends.first : -1, kInfinity).first->second;
      own = std::min(own, speed.gigabytes_per_second);
      worst.microseconds = std::max(worst.microseconds, speed.microseconds);
    }
    for (std::map<int64_t, double>& own : cards) {
      if (own.size() > 1) own.erase(-1);
      double total = own.empty() ? kUnlinkedGigabytesPerSecond : 0;
      for (const auto& [card, rate] : own) total += rate;
      worst.gigabytes_per_second = std::min(worst.gigabytes_per_second, total);
    }
    if (std::ranges::any_of(cards, [](const auto& own) { return own.empty(); })) {
      to_.add_warnings(absl::StrCat("a machine has no link to any other, so assumed one of ",
                                    kUnlinkedGigabytesPerSecond, " GB/s for all its devices"));
    }
    return worst;
  }

  // A latency that is a name, such as NVL, leaves the device's own.
  void AddLevel(int64_t size, bool between, const Value& latencies) {
    v1::Level& level = *to_.add_levels();
    level.set_size(size);
    const LinkSpeed speed = between ? BetweenMachines() : WithinMachines();
    if (between) level.set_shared_gigabytes_per_second(speed.gigabytes_per_second);
    if (!between) level.set_gigabytes_per_second(speed.gigabytes_per_second);
    if (speed.microseconds > 0) level.set_latency_microseconds(speed.microseconds);
    for (const std::string_view algorithm : {"ring", "tree"}) {
      const auto hop =
          NumberOf(FieldOf(FieldOf(latencies, between ? "inter" : "intra"), algorithm));
      if (hop > 0) level.set_latency_microseconds(*hop);
    }
    const std::optional<double> base = NumberOf(FieldOf(FieldOf(latencies, "base"), "ring"));
    if (base && !between) level.set_start_microseconds(*base);
  }

  v1::Cluster to_;
  std::vector<int64_t> counts_;  // Of accelerators, by machine.
  std::set<Accelerator> kinds_;
  std::map<int64_t, Member> members_;
  std::map<std::pair<int64_t, int64_t>, LinkSpeed> speeds_;
};

}  // namespace

absl::StatusOr<v1::Cluster> ImportPaddleCluster(const google::protobuf::Struct& json) {
  return ClusterImporter().Run(json);
}

}  // namespace shardwright
