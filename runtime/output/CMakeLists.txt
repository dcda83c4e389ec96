zerotrain_layer(output
  SOURCES disk_space.cpp output_folder.cpp run_options.cpp run_output.cpp step_log.cpp trained_model.cpp
  USES setup monitor)
