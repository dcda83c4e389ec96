zerotrain_layer(runtime
  SOURCES bench.cpp block_walker.cpp checkpoint_tools.cpp config.cpp config_keys.cpp data_source.cpp optimizer_config.cpp preview.cpp engine.cpp
          engine_config.cpp evaluate.cpp fit.cpp fit_check.cpp flags.cpp footprint.cpp generate.cpp
          launcher.cpp memory_config.cpp output_folder.cpp placement.cpp plan.cpp profiler.cpp resume.cpp
          run_options.cpp schedules.cpp setup.cpp tensor_parallel_config.cpp train.cpp trained_model.cpp
          tuning_config.cpp
  USES checkpoint data)
