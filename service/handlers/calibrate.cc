#include "formats/calibration/calibrate.h"

#include "base/status.h"
#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<v1::CalibrateResponse> LocalApi::Calibrate(const v1::CalibrateRequest& request) {
  const auto should_stop = [&] { return limits_.OutOfTime(); };
  v1::CalibrateResponse response;
  SW_ASSIGN_OR_RETURN(*response.mutable_cluster(),
                      CalibrateCluster(request, limits_.threads, should_stop));
  return response;
}

}  // namespace shardwright
