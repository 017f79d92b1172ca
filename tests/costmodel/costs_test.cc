#include <cmath>
#include <fstream>
#include <map>

#include "absl/strings/str_split.h"
#include "costmodel/comp_op_cost.h"
#include "tests/support/models.h"

namespace shardwright {
namespace {

using enum CollectiveKind;

// Round figures: 100 GB/s in a node of 8, and 10 GB/s a device between nodes.
Cluster PlainCluster(int64_t nodes) {
  return {.device = {.memory_bytes_per_second = 1e12,
                     .f32_flops = 1e13,
                     .f16_flops = 1e14,
                     .matmul_efficiency = 0.5,
                     .memory_efficiency = 0.5,
                     .launch_seconds = 1e-6},
          .levels = {{"node", 8, {100e9, 2e-6, 1, 0, 1, 0}},
                     {"network", nodes, {10e9, 10e-6, 1, 0, 1, 0}}}};
}

Model Product(int64_t m, int64_t n, int64_t k, DType dtype) {
  return Must(Net()
                  .Parameter("a", {m, k}, dtype)
                  .Parameter("b", {k, n}, dtype)
                  .Op("c", "matmul", {"a", "b"})
                  .Build());
}

TEST(Collectives, FollowTheirClosedForms) {
  const Fabric fabric(PlainCluster(4), Mesh::Of({4, 8}));
  EXPECT_DOUBLE_EQ(fabric.Seconds({kAllGather, 2, 8e9}), 1e-6 + 3 * 2e-6 + 7e9 / 100e9);
  EXPECT_DOUBLE_EQ(fabric.Seconds({kAllReduce, 2, 8e9}), 1e-6 + 2 * (3 * 2e-6 + 7e9 / 100e9));
  EXPECT_DOUBLE_EQ(fabric.Seconds({kAllToAll, 3, 32e9}), 1e-6 + 3 * 2e-6 + 2 * 10e-6 + 24e9 / 10e9);
}

TEST(Collectives, APairIsSlowerAndAPipelineTakesTimeToFill) {
  Cluster cluster = PlainCluster(1);
  cluster.levels[0].link = {
      .bytes_per_second = 100e9, .latency_seconds = 3e-6, .efficiency = 1, .pair_factor = 0.5};
  EXPECT_DOUBLE_EQ(Fabric(cluster, Mesh::Of({4, 2})).Seconds({kAllGather, 2, 1e7}),
                   4e-6 + 100e-6 + 10e-6);
}

TEST(Collectives, AGroupGetsOnlyTheNetworkCardsOfItsOwnDevices) {
  const Fabric fabric(PlainCluster(4), Mesh::Of({4, 4, 2}));
  const auto rate = [&](AxisSet axes) {
    const auto size = static_cast<double>(fabric.mesh().GroupSize(axes));
    return 1e12 * (size - 1) / size / fabric.Seconds({kAllGather, axes, 1e12});
  };
  EXPECT_NEAR(rate(1), 10e9, 1e6);
  EXPECT_NEAR(rate(1 | 4), 20e9, 1e6);
  EXPECT_NEAR(rate(7), 80e9, 1e6);
}

TEST(Collectives, AGroupThatStraddlesNodesPaysForTheNetwork) {
  const Fabric fabric(PlainCluster(3),
                      Mesh::Of({4, 6}));  // The second group has two devices in one node.
  EXPECT_NEAR(fabric.Seconds({kAllGather, 2, 6e12}), 5e12 / 20e9, 1e-3);
}

TEST(Collectives, CuttingTheMeshIntoMoreAxesGainsNothing) {
  const Cluster cluster = ShortCluster("8x8xH100");
  const Fabric flat(cluster, Mesh::Of({64}));
  for (const Mesh& mesh : {Mesh::Of({4, 4, 4}), Mesh::Of({2, 4, 8}), Mesh::Of({16, 2, 2})}) {
    const Fabric cut(cluster, mesh);
    for (const double bytes : {1e2, 1e6, 1e10}) {
      const double merged = flat.Seconds({kAllGather, 1, bytes});
      double staged = 0;
      for (int axis = 0; axis < 3; ++axis) {
        staged += cut.Seconds(
            {kAllGather, 1U << axis, bytes / static_cast<double>(mesh.GroupSize(6U << axis))});
      }
      EXPECT_DOUBLE_EQ(cut.Seconds({kAllGather, 7, bytes}), merged);
      EXPECT_GT(staged, merged) << mesh.ToString() << " " << bytes;
    }
  }
}

TEST(CompOpCost, OfAMatmulIsWorkedOutByHand) {
  const Fabric fabric(PlainCluster(1), Mesh::Of({8}));
  const Model model = Product(8192, 1024, 512, DType::kBF16);
  const CompOpCost cost(model.rule(0), {LegalChoices(model.rule(0))[0]}, fabric);  // Split by rows.
  const double flops = 2.0 * 1024 * 1024 * 512;
  const double bytes = 2.0 * (1024 * 512 + 512 * 1024 + 1024 * 1024);
  EXPECT_EQ(cost.forward.flops, flops);
  EXPECT_EQ(cost.backward.flops, 2 * flops);
  EXPECT_EQ(cost.forward.memory_traffic_bytes, bytes);
  EXPECT_DOUBLE_EQ(cost.forward.compute_seconds, 1e-6 + std::hypot(flops / 0.5e14, bytes / 0.5e12));
  EXPECT_DOUBLE_EQ(cost.backward.compute_seconds, 2 * cost.forward.compute_seconds);
  EXPECT_EQ(cost.result_bytes, 2 * 1024 * 1024);
  EXPECT_EQ(cost.saved_operand_bytes, 4 * 1024 * 512);
}

TEST(CompOpCost, ASplitSoftmaxExchangesItsStatistics) {
  const Fabric fabric(PlainCluster(1), Mesh::Of({8}));
  const Model model = Must(Net().Parameter("x", {100, 4096}).Op("y", "softmax", {"x"}).Build());
  const CompOpCost cost(model.rule(0), {LegalChoices(model.rule(0))[1]}, fabric);
  EXPECT_EQ(cost.forward.memory_traffic_bytes, 2 * 4 * 100 * 512);
  EXPECT_EQ(cost.backward.memory_traffic_bytes, 3 * 4 * 100 * 512);
  EXPECT_DOUBLE_EQ(cost.forward.communication_seconds, 2 * fabric.Seconds({kAllReduce, 1, 400}));
  EXPECT_DOUBLE_EQ(cost.backward.communication_seconds, fabric.Seconds({kAllReduce, 1, 400}));
}

TEST(CompOpCost, AResidualSumHandsOnItsGradientForNothing) {
  const Fabric fabric(PlainCluster(1), Mesh::Of({8}));
  const auto backward = [&](const Shape& other) {
    const Model model = Must(
        Net().Parameter("a", {64, 64}).Parameter("b", other).Op("y", "add", {"a", "b"}).Build());
    return CompOpCost(model.rule(0), {}, fabric).backward.memory_traffic_bytes;
  };
  EXPECT_EQ(backward({64, 64}), 0);
  EXPECT_EQ(backward({64}), 4 * (64 * 64 + 64));
}

using Row = std::map<std::string, std::string>;

class Measured : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("SHARDWRIGHT_DATA");
    if (folder == nullptr) GTEST_SKIP() << "SHARDWRIGHT_DATA is not set";
    folder_ = folder;
  }

  // Checks the median relative error on each device that we have a profile for. `predict` gives
  // seconds, or nothing for a row that does not count.
  template <typename Predict>
  void ExpectMedianErrorBelow(double most, const std::string& table, Predict predict) {
    const std::map<std::string, std::string> devices = {{"A100-SXM-80", "A100-80GB"},
                                                        {"H100-SXM", "H100"},
                                                        {"H200-SXM", "H200"},
                                                        {"B200-SXM", "B200"}};
    std::ifstream file(folder_ + "/measured/" + table);
    std::vector<std::string> header;
    std::map<std::string, std::vector<double>> errors;
    for (std::string line; std::getline(file, line);) {
      const std::vector<std::string> cells = absl::StrSplit(absl::StripAsciiWhitespace(line), ',');
      if (header.empty()) header = cells;
      Row row;
      for (size_t i = 0; i < cells.size(); ++i) row[header[i]] = cells[i];
      if (!devices.contains(row["gpu"])) continue;
      if (const std::optional<double> seconds = predict(row, devices.at(row["gpu"]))) {
        errors[row["gpu"]].push_back(std::abs(*seconds * 1e6 / std::stod(row["time_us"]) - 1));
      }
    }
    EXPECT_EQ(errors.size(), devices.size());
    for (auto& [device, own] : errors) {
      std::ranges::sort(own);
      std::cout << table << " " << device << ": median error " << own[own.size() / 2] << " over "
                << own.size() << " rows\n";
      EXPECT_LT(own[own.size() / 2], most) << device;
    }
  }

  static double Forward(const Model& model, const std::string& device) {
    return CompOpCost(model.rule(0), {}, Fabric(ShortCluster("1x" + device), Mesh::Of({1})))
        .forward.compute_seconds;
  }

 private:
  std::string folder_;
};

TEST_F(Measured, Matmuls) {
  ExpectMedianErrorBelow(
      0.2, "gemm.csv", [](Row& row, const std::string& device) -> std::optional<double> {
        if (row["dtype"] != "bf16" || row["batch"] != "1" || std::stod(row["time_us"]) < 50) {
          return std::nullopt;
        }
        return Forward(
            Product(std::stoi(row["m"]), std::stoi(row["n"]), std::stoi(row["k"]), DType::kBF16),
            device);
      });
}

TEST_F(Measured, Attention) {
  ExpectMedianErrorBelow(
      0.3, "attention.csv", [](Row& row, const std::string& device) -> std::optional<double> {
        if (row["direction"] != "fwd" || std::stod(row["time_us"]) < 50) return std::nullopt;
        const auto shape = [&](const char* heads, const char* size) {
          return Shape{std::stoi(row["batch"]), std::stoi(row[heads]), std::stoi(row["seq"]),
                       std::stoi(row[size])};
        };
        Net net;
        net.Input("q", shape("heads", "qk_head_dim"), DType::kBF16)
            .Input("k", shape("kv_heads", "qk_head_dim"), DType::kBF16);
        net.Input("v", shape("kv_heads", "v_head_dim"), DType::kBF16)
            .Op("y", "attention", {"q", "k", "v"}, {{"causal", row["causal"]}});
        const absl::StatusOr<Model> model = net.Build();
        return model.ok() ? std::optional(Forward(*model, device)) : std::nullopt;
      });
}

TEST_F(Measured, CollectivesWithinANode) {
  ExpectMedianErrorBelow(
      0.3, "collectives.csv", [](Row& row, const std::string& device) -> std::optional<double> {
        const std::map<std::string, CollectiveKind> kinds = {{"all_reduce", kAllReduce},
                                                             {"all_gather", kAllGather},
                                                             {"reduce_scatter", kReduceScatter},
                                                             {"all_to_all", kAllToAll}};
        const double bytes = std::stod(row["size_bytes"]);
        if (row["suspect"] == "1" || row["n_nodes"] != "1" || bytes < 1e6 ||
            !kinds.contains(row["op"])) {
          return std::nullopt;
        }
        return Fabric(ShortCluster(row["n_gpus"] + "x" + device),
                      Mesh::Of({std::stoi(row["n_gpus"])}))
            .Seconds({kinds.at(row["op"]), 1, bytes});
      });
}

}  // namespace
}  // namespace shardwright
