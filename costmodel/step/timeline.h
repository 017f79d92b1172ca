// The time of a step, from the traces of its blocks. A device computes, and has two networks, in
// its node and between nodes.
//
// An activation's collectives block it. A parameter's gather runs beside the block before, and its
// gradient's reduction beside the block after, for as long as that block leaves the network free;
// kernels run a little slower meanwhile. What is gathered once a step queues from the step's
// start, and what is reduced once a step queues behind the last micro-batch. Stages then run in
// their pipeline's order, each as soon as its rank is free and what it needs has arrived.
#pragma once

#include <vector>

#include "costmodel/step/job.h"
#include "costmodel/step/pipeline.h"
#include "costmodel/step/trace.h"

namespace shardwright {

// Of the rank that is busy for longest.
struct StepTimes {
  double compute_seconds = 0;
  double communication_seconds = 0;  // Hidden or not.
  double exposed_seconds = 0;        // What communication adds.
  double bubble_seconds = 0;
  double host_seconds = 0;  // Of compute_seconds: the device waits for its host.

  double step_seconds() const { return compute_seconds + exposed_seconds + bubble_seconds; }
};

// A stretch of a rank's time. Passes and updates hold its device; the others, its network.
struct Span {
  enum Kind : uint8_t { kForward, kBackward, kUpdate, kGather, kReduce, kSend };
  Kind kind;
  int rank;
  int stage;            // -1 for what is done for all the rank's stages.
  int64_t micro_batch;  // -1 for what is done once a step.
  double start, end;
};

class Timeline {
 public:
  // Communication that happens once a step, for one stage.
  struct Queue {
    double seconds = 0;
    double exposed = 0;  // What one pass of the stage cannot hide.
  };
  struct Stage {
    double forward = 0, backward = 0;  // For one micro-batch, as are the next lines.
    double compute = 0, host = 0, communication = 0;
    double send_forward = 0, send_backward = 0;
    Queue gathers, reductions;
  };

  // `cuts` are as from Staging::Cuts. The job must outlive it.
  Timeline(const Job& job, Traces traces, const Pipeline& pipeline, const std::vector<int>& cuts);

  const std::vector<Stage>& stages() const { return stages_; }
  double BusySeconds(int rank) const;
  double LeastSeconds() const;  // A quick bound on Seconds().
  double Seconds() const { return Seconds(/*sends=*/true); }
  StepTimes Times() const;
  double work() const;  // Of Seconds(), in the units of the search's budget.
  // A step of that many micro-batches, from Pipeline::Shortened. A rank's passes are in order.
  std::vector<Span> Spans(int64_t micro_batches) const;

 private:
  struct Rank {
    double before = 0, after = 0;  // Communication that nothing runs beside.
    double update = 0;
    double tied = 0;  // Adding up gradients with other ranks, once all of those are done.
  };

  void AddStage(Traces traces, int begin, const std::vector<PerStepWork>& per_step);
  double PassesSeconds(int rank) const;
  int64_t Played() const;
  double Seconds(bool sends) const;
  double Play(int64_t micro_batches, bool sends, std::vector<Span>* spans = nullptr) const;

  const Job& job_;
  Pipeline pipeline_;
  std::vector<Stage> stages_;
  std::vector<Rank> ranks_;
};

// One pass of a block, with `beside` running in the background.
double PassSeconds(const Job& job, const PassTrace& pass, const NetworkLoad& beside);

}  // namespace shardwright
