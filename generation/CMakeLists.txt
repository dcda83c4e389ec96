zerotrain_layer(generation
  SOURCES generator.cpp sampler.cpp
  USES models engine text)
