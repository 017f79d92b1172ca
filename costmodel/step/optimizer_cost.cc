#include "costmodel/step/optimizer_cost.h"

#include <algorithm>
#include <cmath>

#include "costmodel/kernels/kernels.h"

namespace shardwright {
namespace {

// Of bitsandbytes and torchao: a byte for each moment, a scale in fp32 for each block of them, and
// no quantisation of small tensors.
constexpr double kMomentBlock = 256;
constexpr double kFewestQuantized = 4096;

// Of torch.optim, which fuses neither Muon nor Adafactor. A pass reads or writes the share once.
constexpr double kNewtonSchulzSteps = 5;
constexpr double kMuonPasses = 13;
constexpr double kMuonLaunches = 6;
constexpr double kAdafactorPasses = 17;
constexpr double kAdafactorLaunches = 20;
constexpr int kAdafactorNorms = 3;  // Of the weights, the update, and the rows' moments.

class Update {
 public:
  Update(const Job& job, const Tensor& parameter, const Layout& layout,
         const MeshTopology& topology, OptimizerCost& cost)
      : job_(job),
        parameter_(parameter),
        layout_(layout),
        topology_(topology),
        cost_(cost),
        local_(LocalShape(layout, parameter.type.shape, topology.mesh())),
        elements_(static_cast<double>(Elements(local_))),
        own_(DTypeBytes(parameter.type.dtype)),
        precise_(std::max<double>(own_, DTypeBytes(DType::kF32))),
        moment_(job.execution().moment_type == DType::kF32
                    ? precise_
                    : DTypeBytes(job.execution().moment_type)) {
    cost_.state_bytes = own_ < precise_ ? elements_ * precise_ : 0;
  }

  void Run(const Offload& offload) && {
    const Optimizer optimizer = job_.optimizer;
    if (optimizer == Optimizer::kMuon && parameter_.like_matrices > 0) {
      Muon();
    } else if (optimizer == Optimizer::kAdafactor) {
      Adafactor();
    } else if (optimizer == Optimizer::kAdamW8Bit && elements_ >= kFewestQuantized) {
      Fused(2 * (elements_ + DTypeBytes(DType::kF32) * std::ceil(elements_ / kMomentBlock)));
    } else {
      Fused(optimizer == Optimizer::kSgd ? 0 : 2 * elements_ * moment_);
    }
    MoveToHost(offload);
  }

 private:
  // Those that split the dimension which is `back` from the end.
  AxisSet Splitting(int back) const {
    AxisSet axes = 0;
    for (const int axis : layout_.AxesOfDim(static_cast<int>(local_.size()) - back)) {
      axes |= 1U << axis;
    }
    return axes;
  }
  double Local(int back) const { return static_cast<double>(local_[local_.size() - back]); }

  // One kernel serves all parameters. It reads the gradient, reads and writes the state, and writes
  // the weight, which it also reads unless there is a master copy.
  void Fused(double moment_bytes) {
    cost_.state_bytes += moment_bytes;
    const double traffic = 2 * cost_.state_bytes + elements_ * own_ * (own_ < precise_ ? 2 : 3);
    cost_.compute_seconds =
        job_.cluster.runtime.update_factor * job_.cluster.device.MemorySeconds(traffic);
  }

  // As in ZeRO-Offload (Ren et al. 2021): the gradient goes to the host, which updates the weight
  // and sends it back. An offloaded weight stays there, or else goes there.
  void MoveToHost(const Offload& offload) {
    const auto [activations, state, weights] = offload;
    const Device& device = job_.cluster.device;
    if (state != weights) cost_.copied_weight_bytes = elements_ * own_;
    if (state) {
      const DType dtype = parameter_.type.dtype;
      const bool summed_wide =
          dtype == DType::kBF16 || (dtype == DType::kF16 && job_.execution().gradient_type);
      cost_.copied_gradient_bytes =
          elements_ * (summed_wide ? job_.cluster.runtime.ReductionBytes() : own_);
      cost_.host_bytes = std::exchange(cost_.state_bytes, 0);
      // With no master copy, the host needs one of the weights themselves.
      if (own_ >= precise_ && !weights) cost_.host_bytes += elements_ * own_;
      cost_.host_seconds = std::exchange(cost_.compute_seconds, 0) /
                           device.MemorySeconds(device.host_memory_bytes_per_second);
      cost_.scratch_bytes = 0;
    }
    cost_.copy_seconds =
        device.HostLinkSeconds(cost_.copied_gradient_bytes + cost_.copied_weight_bytes);
  }

  // The host has to launch each kernel, so the slower of the two sets the pace.
  void Unfused(double passes, double launches, double product_seconds) {
    const Device& device = topology_.device();
    const double memory = device.MemorySeconds(passes * elements_ * precise_);
    cost_.compute_seconds = std::max(memory + launches * device.launch_seconds + product_seconds,
                                     launches * topology_.host_seconds());
  }

  void AllReduce(AxisSet axes, double numbers, int count) {
    const Collective own{CollectiveKind::kAllReduce, axes, numbers * precise_};
    if (axes != 0) cost_.collectives.push_back({own, count, count * topology_.Seconds(own)});
  }

  // Shazeer and Stern 2018. A matrix keeps one moment for each row and each column.
  void Adafactor() {
    const bool factored = local_.size() > 1;
    const double rows = factored ? elements_ / Local(1) : elements_;
    const double columns = factored ? elements_ / Local(2) : 0;
    cost_.state_bytes += (rows + columns) * precise_;
    cost_.scratch_bytes = 2 * elements_ * precise_;  // Its update, and that of the one before.
    Unfused(kAdafactorPasses, kAdafactorLaunches, 0);
    AllReduce(layout_.AxesIn(State::kSplit), 1, kAdafactorNorms - (factored ? 0 : 1));
    if (!factored) return;
    AllReduce(Splitting(1), rows, 1);
    AllReduce(Splitting(2), columns, 1);
  }

  // Without its launch.
  double Product(double rows, double columns, double inner) const {
    static const Rule* const rule = new Rule{.operands = {{.type = {.dtype = DType::kBF16}}},
                                             .traits = {.kernel = Kernel::kMatmul}};
    const Gemm gemm{1, rows, columns, inner};
    const double bytes = DTypeBytes(DType::kBF16) * (rows * columns + (rows + columns) * inner);
    return KernelSeconds(topology_.device(), topology_.runtime(), *rule,
                         {gemm.flops(), bytes, gemm}, false) -
           topology_.device().launch_seconds;
  }

  // Jordan et al. 2024. Newton-Schulz iteration needs a whole matrix. The ranks that share one take
  // as many like matrices as they are, and in one all-to-all give each of them a whole one, in
  // bf16. Another takes the results back.
  void Muon() {
    const Shape& shape = parameter_.type.shape;
    const auto m = static_cast<double>(std::min(shape.back(), shape[shape.size() - 2]));
    const auto n = static_cast<double>(std::max(shape.back(), shape[shape.size() - 2]));
    const Mesh& mesh = topology_.mesh();
    const AxisSet axes = Splitting(1) | Splitting(2);
    const auto alike = static_cast<double>(
        CeilDiv(parameter_.like_matrices, job_.cluster.devices() / mesh.devices()));  // On a stage.
    const double stacked = elements_ / (Local(1) * Local(2));
    // This parameter's share of the rounds that all of them take.
    const double rounds =
        std::ceil(alike * stacked / static_cast<double>(mesh.GroupSize(axes))) / alike;
    const double narrow = DTypeBytes(DType::kBF16);
    cost_.state_bytes += elements_ * moment_;
    cost_.scratch_bytes = narrow * (4 * m * n + 3 * m * m) + Local(1) * Local(2) * precise_;
    const double steps = rounds * kNewtonSchulzSteps;
    Unfused(kMuonPasses, kMuonLaunches + 3 * steps,
            steps * (Product(m, m, n) + Product(m, m, m) + Product(m, n, m)));
    if (axes == 0) return;
    const double each = topology_.Seconds({CollectiveKind::kAllToAll, axes, narrow * m * n});
    cost_.collectives.push_back(
        {{CollectiveKind::kAllToAll, axes, narrow * elements_}, 2, 2 * rounds * each});
  }

  const Job& job_;
  const Tensor& parameter_;
  const Layout& layout_;
  const MeshTopology& topology_;
  OptimizerCost& cost_;
  Shape local_;
  double elements_, own_, precise_, moment_;  // The last three are bytes of an element.
};

}  // namespace

OptimizerCost::OptimizerCost(const Job& job, const Tensor& parameter, const Layout& layout,
                             const MeshTopology& topology, const Offload& offload) {
  Update(job, parameter, layout, topology, *this).Run(offload);
}

double OptimizerCost::seconds() const {
  double seconds = compute_seconds + host_seconds + copy_seconds;
  for (const Calls& calls : collectives) seconds += calls.seconds;
  return seconds;
}

}  // namespace shardwright
