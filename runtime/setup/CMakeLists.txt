zerotrain_layer(setup
  SOURCES data_source.cpp engine_builder.cpp hub_data.cpp placement.cpp reference_model.cpp run_plan.cpp
  USES planner launch)
