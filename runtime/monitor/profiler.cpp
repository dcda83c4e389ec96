#include "runtime/monitor/profiler.h"

#include "runtime/monitor/peak_flops.h"

namespace zerotrain {
namespace {

// Communication is exposed while the compute stream waits for another stream, or runs a collective
// itself. Those collectives may lie inside a block's span, and come before it in the list.
Breakdown break_down(std::vector<Span> spans) {
  std::ranges::reverse(spans);
  Breakdown time;
  double counted_from = std::numeric_limits<double>::infinity();
  for (const Span& span : spans) {
    const Activity activity = span.label.activity;
    const double length = span.ended - span.began;
    if (activity == Activity::kOptimizer) time.optimizer += length;
    if (span.lane != Lane::kCompute) continue;
    const bool nested = span.began >= counted_from && span.ended > counted_from;
    if (activity == Activity::kCommunication) time.communication += length;
    if (nested) {
      if (activity == Activity::kCommunication) time.compute -= length;
      continue;
    }
    counted_from = span.began;
    time.communication += span.began - span.reached;
    if (activity == Activity::kCompute) time.compute += length;
  }
  return time;
}

std::string name_event(const char* what, int rank, int lane, const std::string& name) {
  return Json{{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", {{"name", name}}}}
      .dump();
}

}  // namespace

ProfilerOptions::ProfilerOptions(const RunConfig& config)
    : breakdown(*config.wall_clock_breakdown), trace(config.trace.if_given()) {
  if (config.peak_tflops.given()) peak_flops = 1e12 * *config.peak_tflops;
  if (trace && (is_directory(*trace) || trace->empty())) config.trace.reject("it must name a file");
}

bool is_trace(const Path& file) {
  const std::string start = read_start_of(file, 64);
  return start.empty() || start == "[\n" || start.starts_with("[\n{\"ph\":\"X\",\"name\":\"") ||
         start.starts_with("[\n{\"args\":{\"name\":\"");
}

// The trace is Chrome's JSON array of events. Perfetto also opens one that a crash left unclosed.
Profiler::Profiler(ProfilerOptions options, const Cost& of_one_token, DType dtype,
                   const Device& device, Job& job, Log& log)
    : options_(std::move(options)),
      device_(device),
      job_(job),
      log_(log),
      flops_per_token_(static_cast<double>(of_one_token.flops)),
      flops_per_squared_length_(static_cast<double>(of_one_token.flops_per_squared_length)) {
  if (options_.breakdown && !options_.peak_flops)
    options_.peak_flops = peak_flops_of(device_, dtype, log);
  if (options_.trace && job.rank() == 0) {
    create_directories(absolute(*options_.trace).parent_path());
    break_hard_links(*options_.trace);
    write_file(*options_.trace, "[\n");
  }
  job.barrier();
  origin_ = seconds_now();
  device_.record_in(&timeline_);
}

Profiler::~Profiler() { device_.record_in(nullptr); }

void Profiler::append_to_trace(const std::string& text) {
  if (trace_failed_) return;
  try {
    const File file = File::open_for_writing(options_.trace.value());
    file.lock();
    file.append(text);
  } catch (const Error& error) {
    trace_failed_ = true;
    log_.warning(formatted("{}. Training goes on without the trace", error.what()));
  }
}

std::vector<Span> Profiler::take_spans() {
  std::vector<Span> spans = timeline_.take_finished();
  if (!options_.trace) return spans;
  std::string events;
  for (const auto& [lane, label, reached, began, ended] : spans) {
    events +=
        formatted(R"({{"ph":"X","name":"{}{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}},)"
                  "\n",
                  label.name, label.block < 0 ? "" : formatted(" {}", label.block), job_.rank(),
                  static_cast<int>(lane) + 1, 1e6 * (began - origin_), 1e6 * (ended - began));
  }
  append_to_trace(events);
  return spans;
}

void Profiler::step_done(const SampleSize& step, double data_seconds, double step_seconds,
                         Json& metrics) {
  constexpr int64_t kStepsBetweenSamples = 20;
  const Breakdown time = break_down(take_spans());
  if (++steps_ == 2) std::tie(sum_, recorded_steps_) = std::pair(Breakdown(), 0);
  // An update on a GPU ends during the step after its own.
  sum_ = {sum_.compute + time.compute, sum_.communication + time.communication,
          sum_.optimizer + time.optimizer, sum_.data + (recording_ ? data_seconds : 0),
          sum_.step + (recording_ ? step_seconds : 0)};
  if (recording_) ++recorded_steps_;
  recording_ = records_all() || steps_ % kStepsBetweenSamples == 1;
  device_.record_in(recording_ ? &timeline_ : nullptr);
  if (!options_.breakdown) return;
  const double flops = flops_per_token_ * static_cast<double>(step.tokens) +
                       flops_per_squared_length_ * static_cast<double>(step.squared_lengths);
  metrics.update({{"compute_s", time.compute},
                  {"exposed_communication_s", time.communication},
                  {"optimizer_s", time.optimizer},
                  {"data_s", data_seconds},
                  {"mfu", flops / step_seconds / job_.size() / *options_.peak_flops}});
}

std::optional<Breakdown> Profiler::mean_breakdown() const {
  if (recorded_steps_ == 0) return std::nullopt;
  const auto steps = static_cast<double>(recorded_steps_);
  return Breakdown{sum_.compute / steps, sum_.communication / steps, sum_.optimizer / steps,
                   sum_.data / steps, sum_.step / steps};
}

void Profiler::finish() {
  if (!options_.trace) return;
  take_spans();
  std::string names;
  for (int lane = 0; lane < kLaneCount; ++lane)
    names +=
        name_event("thread_name", job_.rank(), lane + 1, name_of(static_cast<Lane>(lane))) + ",\n";
  const std::string own_name =
      name_event("process_name", job_.rank(), 0, formatted("rank {}", job_.rank()));
  append_to_trace(job_.rank() == 0 ? names : names + own_name + ",\n");
  job_.barrier();
  if (job_.rank() == 0) append_to_trace(own_name + "\n]\n");
}

}  // namespace zerotrain
