// The time of a collective over some axes of a mesh, from the cluster's hierarchy of links.
//
// All the groups of a collective run at once, so a group gets the network cards of its own devices
// and no more: eight devices in a node pool eight cards, and one device a node has one. Latency
// grows with the logarithm of the group's size, so cutting a collective into stages never saves
// any.
#pragma once

#include <array>

#include "base/limits.h"
#include "costmodel/hardware/cluster.h"
#include "graph/mesh.h"

namespace shardwright {

enum class CollectiveKind : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kSendRecv
};

struct Collective {
  CollectiveKind kind;
  AxisSet axes;
  double bytes;  // One group's full buffer, as nccl-tests counts it.
};

// With the cluster cut into `ranks` equal runs of devices: the time for each device of run `from`
// to send `bytes` to its counterpart in run `to`.
double SendSeconds(const Cluster& cluster, int ranks, int from, int to, double bytes);

// `collective`, of a parameter of type `dtype` or of its gradient, in the type that it travels in.
Collective AsSent(Collective collective, DType dtype, const Runtime& runtime);

// A mesh laid on a cluster, or on each of a pipeline's equal runs of its devices. Thread-safe.
class MeshTopology {
 public:
  MeshTopology(const Cluster& cluster, Mesh mesh);

  const Mesh& mesh() const { return mesh_; }
  const Device& device() const { return device_; }
  const Runtime& runtime() const { return runtime_; }
  // For each launch, where the host works beside the device. Otherwise it is in the device's own.
  double host_seconds() const { return device_.synchronous ? 0 : runtime_.host_seconds; }
  double Seconds(const Collective& collective) const;
  // Of a parameter or its gradient, which may share a bucket with others.
  double BucketedSeconds(const Collective& collective) const;
  bool LeavesNodes(AxisSet axes) const { return groups_[axes].leaves_nodes; }

 private:
  struct Group {
    double start_seconds = 0, latency_seconds = 0, fill_share = 0;
    // Seconds for each byte of the buffer.
    double ring = 0, all_reduce = 0, all_to_all = 0;
    bool leaves_nodes = false;
  };
  Group Measure(const Cluster& cluster, AxisSet axes) const;

  Device device_;
  Runtime runtime_;
  Mesh mesh_;
  std::array<Group, 1 << kMaxMeshAxes> groups_;
};

}  // namespace shardwright
