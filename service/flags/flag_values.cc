#include "service/flags/flag_values.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "base/machine.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"

namespace shardwright {

absl::StatusOr<int64_t> Whole(std::string_view flag, const Arguments::Text& text, int64_t least) {
  return text ? ParseCount(flag, *text, least) : 0;
}

absl::StatusOr<double> Number(std::string_view flag, const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && std::isfinite(value) && value >= 0) return value;
  return BadInput(flag, " is ", Quote(text), "; give a number that is not negative");
}

absl::StatusOr<int64_t> Size(std::string_view flag, const std::string& text, double least_bare) {
  if (double bare = 0; absl::SimpleAtod(text, &bare) && bare > 0 && bare < least_bare) {
    return BadInput(flag, " is ", Quote(text), ", and a bare number is bytes; did you mean ", bare,
                    bare < 1024 ? "GiB" : "MiB", "? For bytes, write ", bare, "B");
  }
  return At(flag, ParseBytes(text));
}

absl::StatusOr<int64_t> SizeOrZero(std::string_view flag, const std::string& text,
                                   double least_bare) {
  if (double number = 1; absl::SimpleAtod(text, &number) && number == 0) return 0;
  return Size(flag, text, least_bare);
}

absl::StatusOr<int> ThreadCount(const Arguments& arguments) {
  SW_ASSIGN_OR_RETURN(const int64_t threads, Whole("--threads", arguments.Option("threads"), 1));
  return threads > 0 ? static_cast<int>(std::min<int64_t>(threads, PermittedCores()))
                     : PermittedCores();
}

}  // namespace shardwright
