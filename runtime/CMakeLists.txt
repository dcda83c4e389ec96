zerotrain_layer(runtime
  SOURCES agreement.cpp block_walker.cpp chart.cpp config.cpp config_keys.cpp data_source.cpp
          disk_room.cpp engine_config.cpp engine_core.cpp evaluate.cpp event_file.cpp fit.cpp fit_check.cpp flags.cpp
          footprint.cpp generate.cpp gpu_choice.cpp launcher.cpp memory_config.cpp monitors.cpp
          optimizer_config.cpp output_folder.cpp placement.cpp plan.cpp preview.cpp profiler.cpp
          rank_processes.cpp report.cpp resume.cpp run_files.cpp run_options.cpp schedules.cpp setup.cpp
          step_metrics.cpp tensor_parallel_config.cpp tensor_probes.cpp train.cpp trained_model.cpp
          tuning_config.cpp
  USES checkpoint data)
