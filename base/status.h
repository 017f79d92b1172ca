// Helpers for absl::Status. INVALID_ARGUMENT always means that the user's input is at fault.
#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace shardwright {

template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Puts `place` in front of an error's message.
inline absl::Status At(std::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> At(std::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return At(place, result.status());
}

}  // namespace shardwright

#define SW_RETURN_IF_ERROR(...)                                                    \
  do {                                                                             \
    if (absl::Status sw_status = (__VA_ARGS__); !sw_status.ok()) return sw_status; \
  } while (false)

#define SW_JOIN_INNER(a, b) a##b
#define SW_JOIN(a, b) SW_JOIN_INNER(a, b)
#define SW_ASSIGN_OR_RETURN(target, ...)                                                \
  auto SW_JOIN(sw_result, __LINE__) = (__VA_ARGS__);                                    \
  if (!SW_JOIN(sw_result, __LINE__).ok()) return SW_JOIN(sw_result, __LINE__).status(); \
  target = *std::move(SW_JOIN(sw_result, __LINE__))
