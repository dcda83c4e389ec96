zerotrain_layer(planner
  SOURCES fit.cpp footprint.cpp spare.cpp traffic.cpp
  USES config)
