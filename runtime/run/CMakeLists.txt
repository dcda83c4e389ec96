zerotrain_layer(run
  SOURCES assembly.cpp data_source.cpp disk_room.cpp generator.cpp hub_data.cpp output_folder.cpp placement.cpp resume.cpp run_files.cpp
          automatic_saves.cpp reference.cpp run_options.cpp run_plan.cpp scoring.cpp
          trained_model.cpp training_loop.cpp training_plan.cpp validation.cpp
  USES planner launch monitor)
