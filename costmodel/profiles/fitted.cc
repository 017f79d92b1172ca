#include "costmodel/profiles/fitted.h"

namespace shardwright {

const std::vector<FittedConstant>& FittedConstants() {
  static const auto* const constants = new std::vector<FittedConstant>{
#include "costmodel/profiles/fitted_constants.inc"
  };
  return *constants;
}

const std::vector<MeasuredError>& MeasuredErrors() {
  static const auto* const errors = new std::vector<MeasuredError>{
#include "costmodel/profiles/measured_errors.inc"
  };
  return *errors;
}

}  // namespace shardwright
