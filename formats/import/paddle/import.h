// Reads Paddle's files.
#pragma once

#include <google/protobuf/struct.pb.h>

#include <string_view>

#include "absl/status/statusor.h"
#include "base/text.h"
#include "formats/import/paddle/program.h"
#include "formats/import/paddle/slots.h"
#include "shardwright/v1/cluster.pb.h"

namespace shardwright {

// From a Paddle program to a graph.
absl::StatusOr<v1::Graph> ImportPaddle(PaddleProgram program);

// From the cluster file of Paddle's auto-parallel to ours.
absl::StatusOr<v1::Cluster> ImportPaddleCluster(const google::protobuf::Struct& json);

// PIR, the JSON format of Paddle 3.
//
// Its values have no names, so the nth operator of a type is named as "matmul_3" is, from 0.
absl::StatusOr<PaddleProgram> ReadPir(const google::protobuf::Struct& json);

// ProgramDesc, the format of Paddle before 3.0.
//
// As binary or as text, even if it is cut off.
bool LooksLikeProgramDesc(std::string_view bytes);

absl::StatusOr<PaddleProgram> ReadProgramDesc(std::string_view bytes);

// Takes a program's backward pass and optimizer out. The planner estimates both from the forward
// pass, so a training program gets the plan of its forward part.
//
// Leaves the operators that the outputs need. Those are what is fetched; or else what nothing
// reads, but for metrics.
void KeepForwardPart(PaddleProgram& program, Warnings& warnings);

// From the attributes of a Paddle operator to those of ours.
//
// Those that `slots` lists, under our names.
absl::StatusOr<Attributes> AttributesOf(const PaddleOp& op, const PaddleSlots& slots);

// None if it is absent or is text.
std::vector<double> NumbersAt(const Attributes& attrs, std::string_view name);

bool HasChannelsLast(const PaddleOp& op);

// Restates those that our operator has in another form, as if the channels came first. `rank` is
// that of its first input.
absl::Status RestateAttributes(const PaddleOp& from, size_t rank, OpSource& op);

}  // namespace shardwright
