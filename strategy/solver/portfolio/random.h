#pragma once

#include <boost/random/xoshiro.hpp>
#include <cmath>
#include <cstdint>

namespace shardwright::solver {

// Unlike the standard distributions, these draws are the same with every library.
class RandomGenerator {
 public:
  explicit RandomGenerator(uint64_t seed) : engine_(seed) {}

  double Unit() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }
  bool Chance(double probability) { return Unit() < probability; }
  int Below(size_t count) { return static_cast<int>((engine_() >> 32) * count >> 32); }
  double LogUniform(double least, double most) { return least * std::pow(most / least, Unit()); }

 private:
  boost::random::xoshiro256pp engine_;
};

}  // namespace shardwright::solver
