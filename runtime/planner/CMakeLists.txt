zerotrain_layer(planner
  SOURCES fit.cpp footprint.cpp
  USES config)
