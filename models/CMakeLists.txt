set(families gemma2 gemma3 gpt2 gpt_neox gptj llama mistral phi3 qwen2 qwen3)
list(TRANSFORM families REPLACE ".+" "families/\\0.cpp")
zerotrain_layer(models
  SOURCES architecture.cpp decoder_layer.cpp language_model.cpp layers.cpp linear.cpp model_config.cpp module_block.cpp
          initial_weights.cpp rope.cpp split_plan.cpp sublayers.cpp tensor_parallel.cpp token_batch.cpp
          tuning_plan.cpp vocabulary_blocks.cpp ${families}
  USES comm
  LIBRARIES OpenMP::OpenMP_CXX)
zerotrain_hot_sources(initial_weights.cpp)
