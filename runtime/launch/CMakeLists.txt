zerotrain_layer(launch
  SOURCES agreement.cpp gpu_choice.cpp launcher.cpp process.cpp rank_choice.cpp rank_processes.cpp
  USES config
  LIBRARIES ${CMAKE_DL_LIBS})
set_source_files_properties(process.cpp PROPERTIES COMPILE_DEFINITIONS ZEROTRAIN_VERSION="${PROJECT_VERSION}")
