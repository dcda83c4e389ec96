zerotrain_layer(monitor
  SOURCES chart.cpp event_file.cpp monitors.cpp peak_flops.cpp profiler.cpp report.cpp step_metrics.cpp trackers.cpp
  USES config)
