zerotrain_layer(run
  SOURCES assembly.cpp data_source.cpp disk_room.cpp output_folder.cpp placement.cpp resume.cpp run_files.cpp
          run_options.cpp run_plan.cpp trained_model.cpp training_loop.cpp training_plan.cpp
  USES planner launch monitor)
