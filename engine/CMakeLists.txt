# The models use only this part, and so know nothing of ZeRO.
add_subdirectory(blocks)

zerotrain_layer(engine
  SOURCES block_walker.cpp engine_core.cpp held_blocks.cpp kernel_choice.cpp schedules.cpp tensor_probes.cpp
  USES zero blocks)
