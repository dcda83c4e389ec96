zerotrain_layer(launch
  SOURCES agreement.cpp gpu_choice.cpp host_filter.cpp host_link.cpp host_script.cpp hostfile.cpp launcher.cpp
    line_file.cpp process.cpp rank_choice.cpp rank_processes.cpp spawn.cpp ssh_launcher.cpp ssh_session.cpp
  USES config
  LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(zerotrain_launch PRIVATE ZEROTRAIN_VERSION="${PROJECT_VERSION}")
