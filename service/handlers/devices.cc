#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<v1::ListDevicesResponse> LocalApi::ListDevices(
    const v1::ListDevicesRequest& /*request*/) {
  return absl::UnimplementedError("there is no call ListDevices");
}

}  // namespace shardwright
