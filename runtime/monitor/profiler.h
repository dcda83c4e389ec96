// Where a step's time goes: `wall_clock_breakdown` and --trace.
#pragma once

#include "data/batching/batch_plan.h"
#include "models/cost.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

struct ProfilerOptions {
  explicit ProfilerOptions(const RunConfig& config);

  bool breakdown;
  std::optional<Path> trace;
  std::optional<double> peak_flops;  // of one rank
};

// Whether a run wrote this file, or it is empty.
bool is_trace(const Path& file);

// Where a step's time went, in seconds.
struct Breakdown {
  double compute = 0;
  double communication = 0;  // only the part that compute does not overlap
  double optimizer = 0;
  double data = 0;
  double step = 0;
};

// Records the device's streams: in every step for a breakdown or a trace, and otherwise in a sample
// of steps. Construction and `finish` are collective.
class Profiler {
 public:
  // `of_one_token` is the cost of the whole model, as if it had no tensor parallelism.
  Profiler(ProfilerOptions options, const Cost& of_one_token, DType dtype, const Device& device,
           Job& job, Log& log);
  ~Profiler();

  // Adds the breakdown of the work that has ended since the last call to a step's metrics.
  void step_done(const SampleSize& step, double data_seconds, double step_seconds, Json& metrics);
  // Leaves work that belongs to no step, such as evaluation, out of the next breakdown.
  void skip_ahead() { take_spans(); }
  void finish();

  // The mean over the recorded steps. The first step counts only if it is the only one.
  std::optional<Breakdown> mean_breakdown() const;

 private:
  bool records_all() const { return options_.breakdown || options_.trace; }
  std::vector<Span> take_spans();
  void append_to_trace(const std::string& text);

  ProfilerOptions options_;
  const Device& device_;
  Job& job_;
  Log& log_;
  bool trace_failed_ = false;
  Timeline timeline_;
  int64_t steps_ = 0;
  int64_t recorded_steps_ = 0;
  bool recording_ = true;
  Breakdown sum_;
  double origin_ = 0;
  double flops_per_token_ = 0;
  double flops_per_squared_length_ = 0;
};

}  // namespace zerotrain
