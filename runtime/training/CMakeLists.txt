zerotrain_layer(training
  SOURCES automatic_saves.cpp resume.cpp run_sources.cpp training_loop.cpp training_plan.cpp training_run.cpp
          validation.cpp
  USES output)
