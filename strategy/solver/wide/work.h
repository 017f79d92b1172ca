// What the search's steps count as, in units of about one min-plus operation, of which a core does
// some 10^10 a second. Budgets and turns are counted in these, never in time, so runs repeat.
#pragma once

namespace shardwright::solver {

inline constexpr double kWorkPerSecond = 1e10;

inline constexpr double kWorkPerMessage = 250;
inline constexpr double kWorkPerMessageEntry = 1.2;
inline constexpr double kWorkPerScalar = 12;  // One number in a plain loop.
inline constexpr double kWorkPerReducedEntry = 600;
inline constexpr double kWorkPerOrderStep = 20;
inline constexpr double kWorkPerLaneAddition = 6;

}  // namespace shardwright::solver
