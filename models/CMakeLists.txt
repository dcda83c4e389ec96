zerotrain_layer(models
  SOURCES architecture.cpp decoder_layer.cpp families/gpt2.cpp families/llama.cpp families/qwen2.cpp
          language_model.cpp layers.cpp linear.cpp model_config.cpp random_weights.cpp rope.cpp split_plan.cpp
          tensor_parallel.cpp token_batch.cpp tuning_plan.cpp vocabulary_blocks.cpp
  USES comm
  LIBRARIES OpenMP::OpenMP_CXX)
zerotrain_hot_sources(random_weights.cpp)
