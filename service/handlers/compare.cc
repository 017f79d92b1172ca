#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<v1::CompareResponse> LocalApi::Compare(const v1::CompareRequest& /*request*/) {
  return absl::UnimplementedError("there is no call Compare");
}

}  // namespace shardwright
