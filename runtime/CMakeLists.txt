foreach(room engine config planner launch monitor run commands)
  add_subdirectory(${room})
endforeach()
