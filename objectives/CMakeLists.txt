zerotrain_layer(objectives
  SOURCES dataset_source.cpp objective.cpp objective_options.cpp pair_batch.cpp preference.cpp reference_scores.cpp
  USES data engine)
