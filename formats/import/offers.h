// A cluster with a name and a price, as `compare --cluster` takes it: [NAME=]CLUSTER[@PRICE].
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

// What ReadOffer() gives ReadCluster(). The path of a file is never cut at its '=' or '@'.
std::string ClusterOfOffer(const std::string& text);

// Each part of a mixed short form may have its own price, as in 8xH100@3+8xA100-80GB@1.5. The
// offer's is then their mean over the devices. Errors start with the text.
absl::StatusOr<v1::CompareRequest::Offer> ReadOffer(const std::string& text);

}  // namespace shardwright
