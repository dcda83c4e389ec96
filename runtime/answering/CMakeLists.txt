zerotrain_layer(answering
  SOURCES answer_file.cpp generating_model.cpp prompt_job.cpp
  USES training)
