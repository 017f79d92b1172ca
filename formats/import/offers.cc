#include "formats/import/offers.h"

#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/quantities/parse.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/import/readers.h"

namespace shardwright {
namespace {

struct PricedText {
  std::string cluster;
  std::optional<std::string> price;
};

// What follows the last '@' is a price, unless it is the end of a path.
PricedText SplitPrice(const std::string& text) {
  const size_t at = text.rfind('@');
  if (at == std::string::npos || IsClusterFile(text) || text.find('/', at) != std::string::npos ||
      absl::EndsWithIgnoreCase(text, ".json")) {
    return {text};
  }
  return {text.substr(0, at), text.substr(at + 1)};
}

struct OfferText {
  explicit OfferText(std::string text) {
    const auto is_file = [&] { return IsClusterFile(SplitPrice(text).cluster); };
    if (const size_t equals = text.find('='); equals < text.find('/') && !is_file()) {
      name = text.substr(0, equals);
      text.erase(0, equals + 1);
    }
    const size_t plus = text.rfind('+');
    if (plus == std::string::npos || text.find('@') > plus || absl::StrContains(text, '/') ||
        is_file()) {
      parts = {SplitPrice(text)};
      return;
    }
    for (const std::string_view part : absl::StrSplit(text, '+')) {
      parts.push_back(SplitPrice(std::string(part)));
    }
  }

  std::string cluster() const {
    return absl::StrJoin(parts, "+",
                         [](std::string* out, const PricedText& part) { *out += part.cluster; });
  }

  std::string name;
  std::vector<PricedText> parts;  // One, unless each has its own price.
};

absl::StatusOr<double> PriceOfPart(const PricedText& part) {
  if (!part.price) return BadInput("give every part a price, or one price after the last part");
  return ParseDollars("its price", *part.price);
}

absl::StatusOr<double> MeanPrice(const OfferText& given, const v1::Cluster& cluster) {
  if (given.parts.size() == 1) return given.parts[0].price ? PriceOfPart(given.parts[0]) : 0.0;
  if (cluster.parts_size() != std::ssize(given.parts)) {
    return BadInput("only the parts of a short form can have prices of their own");
  }
  double devices = 0;
  double dollars = 0;
  for (int i = 0; i < cluster.parts_size(); ++i) {
    SW_ASSIGN_OR_RETURN(const double price, PriceOfPart(given.parts[i]));
    double count = 1;
    for (const v1::Level& level : cluster.parts(i).levels()) {
      count *= static_cast<double>(level.size());
    }
    devices += count;
    dollars += count * price;
  }
  return devices > 0 ? dollars / devices : 0;
}

}  // namespace

std::string ClusterOfOffer(const std::string& text) { return OfferText(text).cluster(); }

absl::StatusOr<v1::CompareRequest::Offer> ReadOffer(const std::string& text) {
  const OfferText given(text);
  v1::CompareRequest::Offer offer;
  SW_ASSIGN_OR_RETURN(*offer.mutable_cluster(), ReadCluster(given.cluster()));
  SW_ASSIGN_OR_RETURN(const double price, At(Printable(text), MeanPrice(given, offer.cluster())));
  offer.set_price(price);
  offer.set_name(Printable(given.name.empty() ? given.cluster() : given.name));
  return offer;
}

}  // namespace shardwright
