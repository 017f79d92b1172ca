// What bench/fit_profiles.py has found from public timings.
#pragma once

#include <string_view>
#include <vector>

#include "costmodel/figures.h"
#include "costmodel/quantities.h"

namespace shardwright {

struct FittedFigure {
  std::string_view owner;  // A device's profile, that and " node" or " network", or a runtime.
  std::string_view field;
  double value;
};

// On steps that no figure was fitted to.
struct MeasuredError {
  std::string_view runtime, profile;
  int steps;
  double error;
  std::vector<Range> ranges;  // Of those, and of the fitted ones.
};

const std::vector<FittedFigure>& FittedFigures();
const std::vector<MeasuredError>& MeasuredErrors();

template <typename Own>
void ApplyFitted(std::string_view owner, Own& own) {
  for (const FittedFigure& fitted : FittedFigures()) {
    for (const Figure<Own>& figure : FiguresOf<Own>()) {
      if (fitted.owner == owner && fitted.field == figure.field) {
        own.*figure.member = fitted.value * figure.unit;
      }
    }
  }
}

}  // namespace shardwright
