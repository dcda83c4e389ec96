zerotrain_layer(generation
  SOURCES cache.cpp dispatch.cpp generator.cpp pipeline.cpp sampler.cpp scheduler.cpp scorers.cpp stages.cpp
  USES models engine text)
