// Fits the constants of devices, links and runtimes that one kind of timing bears on.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "calibration/least_squares.h"
#include "calibration/timings.h"
#include "costmodel/profiles/constants.h"

namespace shardwright {

enum class Owner : uint8_t { kDevice, kNode, kNetwork, kRuntime };

// In the units of a cluster file.
struct Change {
  Owner owner;
  std::string name;  // The device's profile, or the runtime's name.
  std::string_view field;
  double before, after;
};

struct FitOptions {
  Evidence evidence;
  std::set<std::string_view> held;  // The fields that are not fitted.
  std::function<bool()> should_stop = [] { return false; };
};

struct Fit {
  std::vector<Change> changes;  // Of the constants that moved.
  Estimate estimate;            // Its predictions are by timing.
};

Fit FitConstants(const std::vector<Timing>& timings, const FitOptions& options, ThreadPool& pool);

}  // namespace shardwright
