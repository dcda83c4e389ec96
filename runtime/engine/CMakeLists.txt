zerotrain_layer(engine
  SOURCES block_walker.cpp engine_core.cpp kernel_choice.cpp schedules.cpp tensor_probes.cpp
  USES checkpoint)
