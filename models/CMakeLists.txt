set(families common gemma2 gemma3 gemma4 gpt2 gpt_neox gpt_oss gptj llama ministral3 mistral mixtral phi3 qwen2 qwen3
             qwen3_5 qwen3_moe smollm3 wrappers)
list(TRANSFORM families REPLACE ".+" "families/\\0.cpp")
zerotrain_layer(models
  SOURCES architecture.cpp decoder_layer.cpp language_model.cpp layers.cpp linear.cpp model_config.cpp module_block.cpp
          initial_weights.cpp preference.cpp rope.cpp rotary_table.cpp split_plan.cpp sublayer.cpp tallies.cpp tensor_parallel.cpp token_batch.cpp
          tuning_plan.cpp vocabulary_blocks.cpp mixers/attention.cpp mixers/delta_net.cpp feed_forward/balancing.cpp
          feed_forward/expert_projection.cpp feed_forward/experts.cpp feed_forward/layer_embedding.cpp
          feed_forward/mlp.cpp feed_forward/shared_expert.cpp ${families}
  USES comm
  LIBRARIES OpenMP::OpenMP_CXX)
zerotrain_hot_sources(initial_weights.cpp)
