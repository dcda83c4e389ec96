zerotrain_layer(runtime
  SOURCES commands/bench.cpp commands/checkpoint_tools.cpp commands/doctor.cpp commands/evaluate.cpp
          commands/generate.cpp commands/plan.cpp commands/preview.cpp commands/train.cpp config/config.cpp
          config/config_keys.cpp config/engine_config.cpp config/flags.cpp config/memory_config.cpp
          config/optimizer_config.cpp config/tensor_parallel_config.cpp config/tuning_config.cpp
          engine/block_walker.cpp engine/engine_core.cpp engine/schedules.cpp engine/tensor_probes.cpp
          launch/agreement.cpp launch/gpu_choice.cpp launch/launcher.cpp launch/process.cpp launch/rank_placement.cpp
          launch/rank_processes.cpp monitor/chart.cpp monitor/event_file.cpp monitor/monitors.cpp
          monitor/profiler.cpp monitor/report.cpp monitor/step_metrics.cpp planner/fit.cpp planner/footprint.cpp
          run/data_source.cpp run/disk_room.cpp run/fit_check.cpp run/output_folder.cpp run/resume.cpp
          run/run_files.cpp run/run_options.cpp run/setup.cpp run/trained_model.cpp
  USES checkpoint data
  LIBRARIES ${CMAKE_DL_LIBS})
set_source_files_properties(launch/process.cpp PROPERTIES COMPILE_DEFINITIONS ZEROTRAIN_VERSION="${PROJECT_VERSION}")
