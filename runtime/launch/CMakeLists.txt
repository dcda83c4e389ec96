zerotrain_layer(launch
  SOURCES agreement.cpp gpu_choice.cpp launcher.cpp process.cpp rank_choice.cpp rank_processes.cpp
  USES config
  LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(zerotrain_launch PRIVATE ZEROTRAIN_VERSION="${PROJECT_VERSION}")
