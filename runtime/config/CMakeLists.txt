zerotrain_layer(config
  SOURCES decide_batch.cpp decide_generation.cpp decide_memory.cpp decide_objective.cpp decide_optimizer.cpp
          decide_parallelism.cpp decide_precision.cpp decide_schedule.cpp decide_tuning.cpp document.cpp
          inheritance.cpp key_check.cpp key_reference.cpp run_config.cpp setting.cpp trainer/arguments.cpp
          trainer/table.cpp trainer/translation.cpp
  USES pricing checkpoint generation objectives)
