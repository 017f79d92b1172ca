// The numbers in a cost graph. Tables are first asked for, once for each distinct case, and then
// all filled in at once, in parallel.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/thread_pool.h"
#include "costmodel/routes.h"
#include "strategy/link_price.h"
#include "strategy/solver/problem.h"
#include "strategy/stop_check.h"

namespace shardwright {

// The layout that each value of a variable gives one tensor, as an index into Tables' own list.
using SideId = int;

class Tables {
 public:
  Tables(const Fabric& fabric, std::vector<solver::Table>& tables)
      : fabric_(fabric), tables_(tables) {}

  int RouterFor(const RouterKey& key);
  // About how many routes there are between all layouts of all routers.
  double RouteCount() const;
  // This and FillLinks leave the tables unusable if they should stop.
  void BuildRouters(ThreadPool& pool, const StopCheck& should_stop);
  const Router& router(int id) const { return *routers_[id]; }

  SideId AddSide(std::vector<Layout> layouts);
  const std::vector<Layout>& side(SideId id) const { return sides_[id]; }

  // A table over one variable. Equal ones are shared.
  solver::TableId AddVector(std::vector<double> entries);
  // One change of layout, by the values of the variables at its two ends.
  int AddLink(int router, SideId from, SideId to);
  solver::TableId TableOf(int link, const LinkPrice& price);
  solver::TableId FromBytes(int link) const { return links_[link].from_bytes; }
  solver::TableId ToBytes(int link) const { return links_[link].to_bytes; }

  double entry_count() const { return entry_count_; }
  void FillLinks(ThreadPool& pool, const StopCheck& should_stop);

 private:
  struct PendingLink {
    int router;
    std::vector<int> from, to;  // The router's layouts.
    solver::TableId from_bytes, to_bytes;
    std::map<LinkPrice, solver::TableId> tables;
    bool accumulates = false;  // For any of them.
  };
  solver::TableId AddMatrix(size_t rows, size_t columns);
  void Fill(const PendingLink& link, const std::vector<std::vector<RouteCost>>& costs);

  const Fabric& fabric_;
  std::vector<solver::Table>& tables_;
  absl::flat_hash_map<RouterKey, int> router_ids_;
  std::vector<RouterKey> router_keys_;
  std::vector<std::unique_ptr<Router>> routers_;
  absl::flat_hash_map<std::vector<Layout>, SideId> side_ids_;
  std::deque<std::vector<Layout>> sides_;
  absl::flat_hash_map<std::vector<double>, solver::TableId> vector_ids_;
  absl::flat_hash_map<std::tuple<int, SideId, SideId>, int> link_ids_;
  std::vector<PendingLink> links_;
  double entry_count_ = 0;
};

}  // namespace shardwright
