// From what a user gives as MODEL to a graph. This may reach the hub and run a Python, so it is for
// clients only: a server is sent the graph.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "shardwright/v1/plan.pb.h"

namespace shardwright {

struct ModelContext {
  std::filesystem::path folder;  // That a relative path starts from.
  // Its job fills in the options that are not given. It cannot allow remote code.
  const v1::Plan* plan = nullptr;
  bool assume_sizes = false;  // As inspection does, where none are given.
  // Called with what is about to be waited for, and with nothing once that is over.
  std::function<void(std::string_view)> on_wait = [](std::string_view) {};
};

struct LoadedModel {
  v1::Graph graph;
  // It was captured just now, and so holds only for these options' sizes, type and mode.
  bool captured = false;
};

// `model` is a file that ReadModel() takes, or a hub name. Errors start with it.
absl::StatusOr<LoadedModel> LoadModel(const std::string& model, const v1::JobOptions& options,
                                      const ModelContext& context);

// Removes those that are built into a `captured` graph, so that none is applied twice.
void ClearCapturedOptions(v1::JobOptions& options);

}  // namespace shardwright
