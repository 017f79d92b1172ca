// What the search's steps count as, in units of about one min-plus operation, of which a core does
// some 10^10 a second. Budgets and turns are counted in these, never in time, so runs repeat.
#pragma once

namespace shardwright::solver {

inline constexpr double kWorkPerSecond = 1e10;

inline constexpr double kWorkPerMessage = 250;
inline constexpr double kFloatsInCache = 1 << 19;
inline constexpr double kWorkPerCachedEntry = 3;
inline constexpr double kWorkPerUncachedEntry = 6;
inline constexpr double kWorkPerScalar = 20;  // One number in a plain loop.
inline constexpr double kWorkPerReducedEntry = 1500;
inline constexpr double kWorkPerOrderStep = 35;
inline constexpr double kWorkPerLaneAddition = 12;

}  // namespace shardwright::solver
