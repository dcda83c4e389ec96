zerotrain_layer(training
  SOURCES automatic_saves.cpp deepspeed_resume.cpp deepspeed_settings.cpp deepspeed_state.cpp resume.cpp run_sources.cpp
          training_loop.cpp training_plan.cpp training_run.cpp validation.cpp
  USES output)
