#include "strategy/tables.h"

#include <cmath>

namespace shardwright {

int Tables::RouterFor(const RouterKey& key) {
  const auto [entry, added] = router_ids_.try_emplace(key, router_keys_.size());
  if (added) router_keys_.push_back(key);
  return entry->second;
}

double Tables::RouteCount() const {
  double count = 0;
  for (const RouterKey& key : router_keys_) {
    count += std::pow(key.parts.size() + (key.gradient ? 3 : 2), 2 * fabric_.mesh().rank());
  }
  return count;
}

void Tables::BuildRouters(ThreadPool& pool) {
  routers_.resize(router_keys_.size());
  pool.ParallelFor(static_cast<int>(routers_.size()), [&](int i) {
    const RouterKey& key = router_keys_[i];
    routers_[i] = std::make_unique<Router>(key.type, key.gradient, key.parts, fabric_);
  });
}

SideId Tables::AddSide(std::vector<Layout> layouts) {
  const auto [entry, added] = side_ids_.try_emplace(layouts, sides_.size());
  if (added) sides_.push_back(std::move(layouts));
  return entry->second;
}

solver::TableId Tables::AddVector(std::vector<double> entries) {
  const auto [entry, added] = vector_ids_.try_emplace(entries, tables_.size());
  if (added) tables_.push_back({static_cast<int>(entries.size()), 1, std::move(entries)});
  return entry->second;
}

solver::TableId Tables::AddMatrix(size_t rows, size_t columns) {
  tables_.push_back({static_cast<int>(rows), static_cast<int>(columns)});
  entry_count_ += static_cast<double>(rows * columns);
  return static_cast<solver::TableId>(tables_.size()) - 1;
}

LinkTables Tables::Link(int router, SideId from, SideId to, bool regather) {
  const auto [entry, added] = link_ids_.try_emplace({router, from, to}, links_.size());
  const size_t rows = sides_[from].size();
  const size_t columns = sides_[to].size();
  if (added) {
    const RouterKey& key = router_keys_[router];
    PendingLink& link = links_.emplace_back(router);
    const auto locate = [&](SideId id, std::vector<int>& indices) {
      std::vector<double> bytes;
      for (const Layout& layout : sides_[id]) {
        indices.push_back(routers_[router]->Find(key.gradient ? layout : WithoutGradient(layout)));
        bytes.push_back(LocalBytes(layout, key.type, fabric_.mesh()));
      }
      return bytes;
    };
    link.tables.from_bytes = AddVector(locate(from, link.from));
    link.tables.to_bytes = static_cast<solver::TableId>(tables_.size());
    tables_.push_back({1, static_cast<int>(columns), locate(to, link.to)});
    link.tables.seconds = AddMatrix(rows, columns);
    link.tables.copy_bytes = AddMatrix(rows, columns);
    link.tables.moving_bytes = AddMatrix(rows, columns);
    link.tables.regather_seconds = -1;
  }
  LinkTables& tables = links_[entry->second].tables;
  if (regather && tables.regather_seconds < 0) tables.regather_seconds = AddMatrix(rows, columns);
  return tables;
}

void Tables::Fill(const PendingLink& link, const std::vector<std::vector<RouteCost>>& costs) {
  const size_t columns = link.to.size();
  const auto allocate = [&](solver::TableId id, double value) {
    tables_[id].entries.assign(link.from.size() * columns, value);
    return tables_[id].entries.data();
  };
  double* seconds = allocate(link.tables.seconds, kInfinity);
  double* copy = allocate(link.tables.copy_bytes, 0);
  double* moving = allocate(link.tables.moving_bytes, 0);
  double* regather = link.tables.regather_seconds < 0
                         ? nullptr
                         : allocate(link.tables.regather_seconds, kInfinity);
  const std::vector<double>& to_bytes = tables_[link.tables.to_bytes].entries;
  for (size_t r = 0; r < link.from.size(); ++r) {
    for (size_t c = 0; c < columns && link.from[r] >= 0; ++c) {
      if (link.to[c] < 0) continue;
      const RouteCost& cost = costs[link.from[r]][link.to[c]];
      const size_t at = r * columns + c;
      seconds[at] = cost.seconds;
      if (!cost.copies()) continue;
      copy[at] = to_bytes[c];
      moving[at] = to_bytes[c] + cost.scratch_bytes;
      if (regather != nullptr) regather[at] = cost.seconds + cost.forward_seconds;
    }
  }
}

void Tables::FillLinks(ThreadPool& pool) {
  std::vector<std::vector<const PendingLink*>> by_router(routers_.size());
  for (const PendingLink& link : links_) by_router[link.router].push_back(&link);
  pool.ParallelFor(static_cast<int>(routers_.size()), [&](int id) {
    const Router& router = *routers_[id];
    std::vector<bool> needed(router.layouts().size());
    for (const PendingLink* link : by_router[id]) {
      for (const int from : link->from) {
        if (from >= 0) needed[from] = true;
      }
    }
    std::vector<std::vector<RouteCost>> costs(needed.size());
    pool.ParallelFor(static_cast<int>(needed.size()), [&](int from) {
      if (needed[from]) costs[from] = router.CostsFrom(from);
    });
    pool.ParallelFor(static_cast<int>(by_router[id].size()),
                     [&](int i) { Fill(*by_router[id][i], costs); });
  });
}

}  // namespace shardwright
