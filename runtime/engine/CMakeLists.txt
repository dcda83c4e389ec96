zerotrain_layer(engine
  SOURCES block_walker.cpp engine_core.cpp schedules.cpp tensor_probes.cpp
  USES checkpoint)
