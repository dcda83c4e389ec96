zerotrain_layer(planner
  SOURCES fit.cpp footprint.cpp generation_bounds.cpp headroom.cpp price_list.cpp search.cpp step.cpp step_bounds.cpp
          step_time.cpp suggestion.cpp traffic.cpp
  USES config)
