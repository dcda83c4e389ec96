zerotrain_layer(planner
  SOURCES fit.cpp footprint.cpp headroom.cpp traffic.cpp
  USES config)
