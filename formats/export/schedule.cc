#include "formats/export/schedule.h"

#include <algorithm>

#include "base/status.h"
#include "costmodel/evaluator.h"
#include "costmodel/routes.h"
#include "formats/convert/plan.h"
#include "formats/version.h"
#include "graph/layout_text.h"

namespace shardwright {
namespace {

class ScheduleWriter {
 public:
  ScheduleWriter(const Job& job, const Sharding& sharding)
      : model_(job.model),
        sharding_(sharding),
        fabric_(job.cluster, sharding.mesh),
        routes_(job.model, fabric_),
        view_of_(model_.graph.tensors.size(), kNone) {
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (model_.is_view[op]) view_of_[model_.graph.ops[op].outputs[0]] = op;
    }
  }

  v1::Schedule Run() && {
    v1::Schedule schedule;
    schedule.set_format_version(kFormatVersion);
    *schedule.mutable_mesh() = MeshToProto(sharding_.mesh);
    for (int v = 0; v < model_.values.size(); ++v) *schedule.add_values() = WriteValue(v);
    for (OpId op = 0; op < model_.op_count(); ++op) {
      if (model_.is_view[op]) continue;
      v1::Schedule::Operator& out = *schedule.add_operators();
      out.set_name(model_.graph.ops[op].name);
      for (const auto [v, u] : model_.reads[op]) *out.add_inputs() = WriteRead(v, u);
    }
    for (const auto [v, u] : model_.reads.back()) *schedule.add_outputs() = WriteRead(v, u);
    return schedule;
  }

 private:
  std::string Text(const Layout& layout) const { return FormatLayout(layout, sharding_.mesh); }

  v1::Schedule::Route WriteRoute(const Value& value, bool gradient, const Layout& from,
                                 const Layout& to, bool regather) {
    const Route& route = routes_.Between(value, gradient, from, to);
    v1::Schedule::Route out;
    out.set_regather(regather && route.copies());
    for (const Step& step : route.steps) {
      v1::Schedule::Step& own = *out.add_steps();
      for (int axis = 0; axis < sharding_.mesh.rank(); ++axis) {
        if (Contains(step.axes, axis)) own.add_axes(sharding_.mesh.names[axis]);
      }
      own.set_layout(Text(step.result));
    }
    return out;
  }

  v1::Schedule::Value WriteValue(int v) {
    const Value& value = model_.values[v];
    const ValueSharding& own = sharding_.values[v];
    const Layout source = SourceLayout(model_, sharding_, value);
    v1::Schedule::Value out;
    out.set_name(model_.tensor(value).name);
    out.set_layout(Text(source));
    if (own.optimizer != own.stored) {
      out.set_layout(Text(own.optimizer));
      *out.mutable_to_stored() = WriteRoute(value, true, own.optimizer, own.stored, false);
    }
    if (value.shared()) {
      const bool gradient = std::ranges::any_of(value.uses, &Use::gradient);
      *out.mutable_to_held() = WriteRoute(value, gradient, source, own.held, own.regather);
    }
    return out;
  }

  v1::Schedule::Read WriteRead(int v, int u) {
    const Value& value = model_.values[v];
    const Use& use = value.uses[u];
    const Layout from =
        value.shared() ? sharding_.values[v].held : SourceLayout(model_, sharding_, value);
    const Layout to = UseLayout(model_, sharding_, use).value_or(Layout{});
    const auto as = [&](TensorId view) {
      return Text(model_.Restate(to, value.tensor, view, sharding_.mesh).value_or(Layout{}));
    };
    v1::Schedule::Read out;
    out.set_value(model_.tensor(value).name);
    *out.mutable_route() = WriteRoute(value, use.gradient, from, to,
                                      use.saved && sharding_.ops[use.op].regather[use.index]);
    for (TensorId t = use.tensor; t != value.tensor; t = model_.graph.ops[view_of_[t]].inputs[0]) {
      v1::Schedule::View& view = *out.add_views();
      view.set_operator_(model_.graph.ops[view_of_[t]].name);
      view.set_layout(as(t));
    }
    std::ranges::reverse(*out.mutable_views());
    out.set_layout(as(use.tensor));
    out.set_gradient(use.gradient);
    out.set_saved(use.saved);
    return out;
  }

  const Model& model_;
  const Sharding& sharding_;
  Fabric fabric_;
  Routes routes_;
  std::vector<OpId> view_of_;  // By tensor: the view that makes it.
};

}  // namespace

absl::StatusOr<v1::Schedule> ToSchedule(const Job& job, const Sharding& sharding) {
  SW_RETURN_IF_ERROR(Evaluate(job, sharding).status());
  return ScheduleWriter(job, sharding).Run();
}

}  // namespace shardwright
