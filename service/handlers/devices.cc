#include "costmodel/profiles/devices.h"

#include "service/handlers/local_api.h"

namespace shardwright {

absl::StatusOr<v1::ListDevicesResponse> LocalApi::ListDevices(
    const v1::ListDevicesRequest& /*request*/) {
  v1::ListDevicesResponse response;
  for (const KnownDevice& known : KnownDevices()) {
    const Device& device = known.device;
    v1::ListDevicesResponse::KnownDevice& listed = *response.add_devices();
    listed.set_name(device.name);
    listed.set_memory_gib(device.memory_bytes / (1 << 30));
    listed.set_memory_gigabytes_per_second(device.memory_bytes_per_second / 1e9);
    listed.set_bf16_teraflops(device.f16_flops / 1e12);
    if (device.Supports(Recipe::kFp8)) listed.set_fp8_teraflops(device.f8_flops / 1e12);
    listed.set_fp4_teraflops(device.f4_flops / 1e12);
    listed.set_link_gigabytes_per_second(known.node.bytes_per_second / 1e9);
    listed.set_nic_gbps(known.network.bytes_per_second * 8 / 1e9);
    listed.set_nvlink_domain(static_cast<int64_t>(device.nvlink_domain));
    listed.set_measured(known.measured());
  }
  return response;
}

}  // namespace shardwright
