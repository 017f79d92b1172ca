#include "costmodel/routes.h"

#include <algorithm>

namespace shardwright {
namespace {

int ActiveAxes(const Mesh& mesh) {
  return static_cast<int>(std::ranges::count_if(mesh.sizes, [](int64_t size) { return size > 1; }));
}

}  // namespace

bool SkipsMinorParts(const Mesh& mesh) { return ActiveAxes(mesh) >= kMaxListedAxes; }

RouterKey::RouterKey(const Model& model, const Value& value, bool gradient, bool skip_minor)
    : type(model.tensor(value).type), gradient(gradient) {
  const Tensor& tensor = model.tensor(value);
  const int rank = static_cast<int>(type.shape.size());
  int whole_dims = 0;
  if (tensor.role == Role::kParameter) whole_dims = skip_minor ? std::min(rank, 2) : rank;
  for (int dim = 0; dim < rank; ++dim) {
    if ((dim < whole_dims || dim == tensor.batch_dim) && type.shape[dim] > 1) {
      parts.push_back({dim});
    }
  }
  for (const TensorPart& own : model.parts[value.tensor]) {
    if (!(skip_minor && own.minor) && std::ranges::count(parts, own.part) == 0) {
      parts.push_back(own.part);
    }
  }
}

const Route& Routes::Between(const Value& value, bool gradient, Layout from, Layout to) {
  if (!gradient) {
    from = WithoutGradient(from);
    to = WithoutGradient(to);
  }
  auto& [key, entry] =
      *entries_.try_emplace(RouterKey(model_, value, gradient, SkipsMinorParts(fabric_.mesh())))
           .first;
  const auto [route, added] = entry.routes.try_emplace({from, to});
  if (added) route->second = Search(key, entry, from, to);
  return route->second;
}

Route Routes::Search(const RouterKey& key, Entry& entry, const Layout& from, const Layout& to) {
  if (from == to) return {{.seconds = 0}};
  if (entry.router == nullptr && ActiveAxes(fabric_.mesh()) <= kMaxListedAxes) {
    entry.router = std::make_unique<Router>(key.type, key.gradient, key.parts, fabric_);
  }
  if (const Router* all = entry.router.get(); all != nullptr) {
    if (all->Find(from) >= 0 && all->Find(to) >= 0) {
      return all->Between(all->Find(from), all->Find(to));
    }
  }
  const Router pair(key.type, key.gradient, from, to, fabric_);
  return pair.Find(to) < 0 ? Route{} : pair.Between(pair.Find(from), pair.Find(to));
}

}  // namespace shardwright
