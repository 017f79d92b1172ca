// Results in the units of those who train: degrees of parallelism, tokens a second, days and
// dollars.
#pragma once

#include <string>
#include <vector>

#include "formats/text/table.h"
#include "shardwright/v1/planner_service.pb.h"

namespace shardwright {

std::string DescribeParallelism(
    const v1::Parallelism& p);  // "dp=8, tp=2, pp=1, cp=1, ep=1, ZeRO 1"
// For a plan whose parallelism is approximate: "approximate: ", and why.
std::string DescribeApproximation(const v1::Plan& plan);

std::string FormatRate(double rate);        // "10,234", or "0.52"
std::string FormatTokens(double tokens);    // "15T"
std::string FormatDays(double days);        // "28.3 days", or "5.2 hours"
std::string FormatDollars(double dollars);  // "$108,672", or "$2.50"

// The real times from which a prediction is off by its expected error, as multiples of it.
struct ErrorRange {
  explicit ErrorRange(double expected_error);
  // "23.5 days to 35.4 days"
  std::string Of(double value, std::string (*format)(double)) const;

  double low, high;
};

// One plan's throughput, on a cluster with a price. Series and differences have such rows too.
using UnitRow = v1::CompareResponse::Row;
using UnitRows = google::protobuf::RepeatedPtrField<UnitRow>;
UnitRow UnitRowOf(const v1::Plan& plan);

// What days and dollars are given for: the job's tokens, or else a round amount.
struct Workscale {
  // `tokens` may be 0.
  Workscale(double tokens, bool has_sequence);
  Workscale(double tokens, const UnitRows& rows);

  // Each is 0 if the row lacks what it takes.
  double Days(const UnitRow& row) const;
  double Dollars(const UnitRow& row) const;
  std::string name() const;  // "15T tokens"

  bool given, in_tokens;
  double amount;
};

// The rows that lead a plan's summary, each a name and a text; and then `rest`.
std::vector<TextRow> AfterUnits(const v1::Plan& plan, const std::vector<TextRow>& rest);

// A heading, and then a line for each row. The first column has the rows' `cluster`, under `title`,
// and the others are numbers.
std::vector<TextRow> UnitTable(const std::string& title, const UnitRows& rows,
                               const Workscale& work);
std::string UnitTableLegend(const UnitRows& rows);  // A sentence, or nothing.

// Each is a table with its title, and then a blank line.
std::string DescribeUnits(const v1::Plan& first, const v1::Plan& second);
std::string DescribeUnits(const v1::FrontierResponse& front, const v1::JobOptions& options);
std::string DescribeUnits(const v1::ScalingResponse& scaling, const v1::JobOptions& options);

}  // namespace shardwright
