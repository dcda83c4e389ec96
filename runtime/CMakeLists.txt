foreach(folder pricing config monitor launch planner setup output training answering commands)
  add_subdirectory(${folder})
endforeach()
