#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "formats/proto/cluster.h"
#include "formats/proto/units.h"
#include "formats/text/units.h"
#include "service/handlers/local_api.h"
#include "service/handlers/search.h"

namespace shardwright {
namespace {

using Offer = v1::CompareRequest::Offer;

absl::Status CheckComparison(const v1::CompareRequest& request) {
  if (request.offers().empty() || request.offers_size() > kMaxSeriesPoints) {
    return BadInput("there are ", request.offers_size(), " clusters to compare; give from 1 to ",
                    kMaxSeriesPoints);
  }
  if (request.request().has_cluster()) return BadInput("give each cluster as one of the offers");
  if (request.request().include_cost_graph()) return BadInput("a comparison has no cost graph");
  const double deadline = request.deadline_seconds();
  if (!(deadline >= 0 && std::isfinite(deadline))) {
    return BadInput("--deadline is ", deadline, " s; give a time such as 30d");
  }
  if (deadline > 0 && request.request().options().tokens() == 0) {
    return BadInput("--deadline needs --tokens, the tokens to train on, such as 15T");
  }
  return CheckBudget(request.request().options());
}

// Its name, its devices and its price. A cluster that is wrong by itself is an error.
absl::StatusOr<UnitRow> RowOfOffer(const Offer& offer, const v1::JobOptions& options) {
  SW_RETURN_IF_ERROR(CheckPrice("its price", offer.price()));
  std::vector<ClusterPart> parts(1);
  if (offer.cluster().parts().empty()) {
    SW_ASSIGN_OR_RETURN(parts[0].cluster, ClusterFromProto(offer.cluster(), options.nic_gbps()));
  } else {
    SW_ASSIGN_OR_RETURN(parts, PartsFromProto(offer.cluster(), options.nic_gbps(), ""));
  }
  UnitRow row;
  row.set_cluster(offer.name().empty() ? PartsToProto(parts).name() : offer.name());
  for (const int64_t devices : DevicesByPart(parts)) row.set_devices(row.devices() + devices);
  const double price = offer.price() > 0 ? offer.price() : options.price();
  if (price > 0) row.set_price(price);
  return row;
}

// The searches of one comparison. A cluster that is offered twice is searched once.
class OfferSearches {
 public:
  OfferSearches(const v1::PlanRequest& request, const CallLimits& limits)
      : request_(request), limits_(limits) {
    request_.mutable_options()->clear_price();
  }

  // What holds for this cluster alone becomes the row's error.
  absl::Status Fill(const v1::Cluster& cluster, UnitRow& row) {
    const auto [entry, added] = found_.try_emplace(cluster.SerializeAsString());
    if (added) {
      SW_ASSIGN_OR_RETURN(entry->second, Search(cluster, row.cluster()));
    }
    row.MergeFrom(entry->second);
    return absl::OkStatus();
  }

  // A warning that not every search gave says which clusters it is about.
  void Describe(v1::CompareResponse& response) const {
    response.set_model_name(model_name_);
    for (const auto& [text, clusters] : warnings_) {
      response.add_warnings(std::ssize(clusters) == plans_
                                ? text
                                : absl::StrCat(absl::StrJoin(clusters, ", "), ": ", text));
    }
  }

 private:
  absl::StatusOr<UnitRow> Search(const v1::Cluster& cluster, const std::string& name) {
    UnitRow row;
    row.set_error("the comparison was cut short before its search");
    if (plans_ > 0 && limits_.OutOfTime()) return row;
    *request_.mutable_cluster() = cluster;
    const absl::StatusOr<v1::PlanResponse> response =
        SearchPlan(request_, limits_, [](const v1::PlanProgress&) {});
    if (const absl::Status& status = response.status(); !status.ok()) {
      if (absl::IsCancelled(status) && plans_ > 0) return row;
      if (!absl::IsInvalidArgument(status) || status.message().starts_with("graph: ")) {
        return status;
      }
      row.set_error(status.message());
      return row;
    }
    const v1::Plan& plan = response->plan();
    ++plans_;
    model_name_ = plan.model_name();
    for (const std::string& text : plan.warnings()) {
      auto known = std::ranges::find(warnings_, text, &SharedWarning::text);
      if (known == warnings_.end()) known = warnings_.insert(known, {text, {}});
      known->clusters.push_back(name);
    }
    row = UnitRowOf(plan);
    row.clear_cluster();
    return row;
  }

  struct SharedWarning {
    std::string text;
    std::vector<std::string> clusters;
  };

  v1::PlanRequest request_;
  const CallLimits& limits_;
  std::map<std::string, UnitRow> found_;
  std::vector<SharedWarning> warnings_;
  std::string model_name_;
  int plans_ = 0;
};

// If no cluster has a plan, the job itself is at fault.
absl::Status CheckAnyPlan(const UnitRows& rows) {
  std::vector<std::string> causes;
  for (const UnitRow& row : rows) {
    if (row.error().empty()) return absl::OkStatus();
    causes.push_back(absl::StrCat(Printable(row.cluster()), ": ", row.error()));
  }
  const bool alike = std::ranges::count(rows, rows[0].error(), &UnitRow::error) == rows.size();
  return BadInput(alike ? rows[0].error() : absl::StrJoin(causes, ". "));
}

void MarkCheapest(v1::CompareResponse& response) {
  const Workscale work(response.tokens(), response.clusters());
  UnitRow* cheapest = nullptr;
  std::vector<std::string> unpriced;
  for (UnitRow& row : *response.mutable_clusters()) {
    if (response.has_deadline_days()) {
      row.set_meets_deadline(row.fits() && row.cost().training_days() <= response.deadline_days());
    }
    if (!row.fits()) {
      if (row.has_cost()) row.mutable_cost()->clear_training_days();
      continue;
    }
    if (!row.has_price()) {
      unpriced.push_back(row.cluster());
      continue;
    }
    if (work.given) row.mutable_cost()->set_training_dollars(work.Dollars(row));
    if (row.has_meets_deadline() && !row.meets_deadline()) continue;
    if (cheapest == nullptr || work.Dollars(row) < work.Dollars(*cheapest)) cheapest = &row;
  }
  if (cheapest != nullptr) cheapest->set_cheapest(true);
  if (unpriced.empty()) return;
  response.add_warnings(absl::StrCat("there is no price for ", QuoteList(unpriced),
                                     ", so its cost is not compared; give --price, or write the "
                                     "dollars a device-hour after the cluster, as in 8xH100@2.5"));
}

}  // namespace

absl::StatusOr<v1::CompareResponse> LocalApi::Compare(const v1::CompareRequest& request) {
  constexpr double kSecondsInDay = 86400;
  SW_RETURN_IF_ERROR(CheckComparison(request));
  const v1::JobOptions& options = request.request().options();
  v1::CompareResponse response;
  response.set_tokens(options.tokens());
  if (request.deadline_seconds() > 0) {
    response.set_deadline_days(request.deadline_seconds() / kSecondsInDay);
  }
  for (const Offer& offer : request.offers()) {
    const std::string place = offer.name().empty()
                                  ? absl::StrCat("offers[", response.clusters_size(), "]")
                                  : Printable(offer.name());
    SW_ASSIGN_OR_RETURN(UnitRow row, At(place, RowOfOffer(offer, options)));
    *response.add_clusters() = std::move(row);
  }
  OfferSearches searches(request.request(), limits_);
  for (int i = 0; i < request.offers_size(); ++i) {
    SW_RETURN_IF_ERROR(searches.Fill(request.offers(i).cluster(), *response.mutable_clusters(i)));
  }
  SW_RETURN_IF_ERROR(CheckAnyPlan(response.clusters()));
  searches.Describe(response);
  MarkCheapest(response);
  return response;
}

}  // namespace shardwright
