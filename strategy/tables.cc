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

void Tables::BuildRouters(ThreadPool& pool, const StopCheck& should_stop) {
  routers_.resize(router_keys_.size());
  pool.ParallelFor(static_cast<int>(routers_.size()), [&](int i) {
    if (should_stop()) return;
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

int Tables::AddLink(int router, SideId from, SideId to) {
  const auto [entry, added] = link_ids_.try_emplace({router, from, to}, links_.size());
  if (!added) return entry->second;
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
  link.from_bytes = AddVector(locate(from, link.from));
  link.to_bytes = static_cast<solver::TableId>(tables_.size());
  tables_.push_back({1, static_cast<int>(sides_[to].size()), locate(to, link.to)});
  return entry->second;
}

solver::TableId Tables::TableOf(int link, const LinkPrice& price) {
  PendingLink& own = links_[link];
  own.accumulates |= price.accumulates;
  const auto [entry, added] = own.tables.try_emplace(price);
  if (added) entry->second = AddMatrix(own.from.size(), own.to.size());
  return entry->second;
}

void Tables::Fill(const PendingLink& link, const std::vector<std::vector<RouteCost>>& costs) {
  const Router& router = *routers_[link.router];
  const size_t columns = link.to.size();
  std::vector<std::pair<LinkPrice, double*>> targets;
  targets.reserve(link.tables.size());
  for (const auto& [price, id] : link.tables) {
    tables_[id].entries.assign(link.from.size() * columns,
                               price.quantity == LinkPrice::kSeconds ? kInfinity : 0);
    targets.emplace_back(price, tables_[id].entries.data());
  }
  for (size_t r = 0; r < link.from.size(); ++r) {
    for (size_t c = 0; c < columns && link.from[r] >= 0; ++c) {
      const auto [from, to] = std::pair(link.from[r], link.to[c]);
      if (to < 0) continue;
      const LinkEnds direct{router.layouts()[from], router.layouts()[to], router.bytes(from),
                            router.bytes(to), costs[from][to]};
      LinkEnds waiting = direct;
      const int by = link.accumulates ? router.Find(Waiting(direct.from, direct.to)) : from;
      if (by != from && by >= 0) {
        waiting.once = &costs[from][by];
        waiting.each = &costs[by][to];
      }
      for (const auto& [price, entries] : targets) {
        entries[r * columns + c] = price(price.accumulates ? waiting : direct, fabric_.device());
      }
    }
  }
}

void Tables::FillLinks(ThreadPool& pool, const StopCheck& should_stop) {
  std::vector<std::vector<const PendingLink*>> by_router(routers_.size());
  for (const PendingLink& link : links_) by_router[link.router].push_back(&link);
  pool.ParallelFor(static_cast<int>(routers_.size()), [&](int id) {
    if (should_stop()) return;
    const Router& router = *routers_[id];
    std::vector<bool> needed(router.layouts().size());
    for (const PendingLink* link : by_router[id]) {
      for (const int from : link->from) {
        if (from >= 0) needed[from] = true;
      }
      for (size_t from = 0; link->accumulates && from < needed.size(); ++from) {
        if (router.layouts()[from].AxesIn(State::kPartial) == 0) needed[from] = true;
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
