zerotrain_layer(setup
  SOURCES data_source.cpp engine_builder.cpp frozen_model.cpp hub_data.cpp placement.cpp prompter.cpp
          reference_model.cpp run_plan.cpp
  USES planner launch)
