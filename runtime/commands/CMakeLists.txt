zerotrain_layer(commands
  SOURCES bench.cpp checkpoint_tools.cpp doctor.cpp evaluate.cpp generate.cpp plan.cpp planned_machine.cpp
          preview.cpp train.cpp
  USES training generation)
