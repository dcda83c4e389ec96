zerotrain_layer(runtime
  SOURCES block_walker.cpp checkpoint_tools.cpp config.cpp config_keys.cpp engine.cpp engine_config.cpp evaluate.cpp
          flags.cpp generate.cpp launcher.cpp output_folder.cpp placement.cpp resume.cpp schedules.cpp
          setup.cpp tensor_parallel_config.cpp train.cpp
  USES checkpoint data)
