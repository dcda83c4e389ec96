zerotrain_layer(commands
  SOURCES bench.cpp chat.cpp checkpoint_tools.cpp doctor.cpp evaluate.cpp generate.cpp plan.cpp
          planned_machine.cpp preview.cpp train.cpp
  USES answering)
