foreach(folder pricing config monitor launch planner setup output training commands)
  add_subdirectory(${folder})
endforeach()
