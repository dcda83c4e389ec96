zerotrain_layer(models
  SOURCES block_parts.cpp decoder_layer.cpp forward_context.cpp initial_weights.cpp language_model.cpp linear.cpp
          metric_accumulators.cpp module_block.cpp rope_table.cpp token_batch.cpp vocabulary_blocks.cpp
          families/common.cpp families/deepseek_v3.cpp families/gemma2.cpp families/gemma3.cpp families/gemma4.cpp
          families/glm4_moe.cpp families/gpt2.cpp families/gpt_neox.cpp families/gpt_oss.cpp families/gptj.cpp
          families/granite.cpp families/lfm2.cpp families/llama.cpp families/minimax_m2.cpp families/ministral3.cpp
          families/mistral.cpp families/mixtral.cpp families/multimodal.cpp families/nemotron_h.cpp families/olmo3.cpp
          families/phi3.cpp families/qwen2.cpp families/qwen3.cpp families/qwen3_5.cpp families/qwen3_moe.cpp
          families/registry.cpp families/rope.cpp families/smollm3.cpp
          lora/tuning_plan.cpp
          parallel/collectives.cpp parallel/expert_exchange.cpp parallel/head_exchange.cpp parallel/head_shares.cpp
          parallel/tensor_parallel_plan.cpp
          spec/architecture.cpp spec/model_config.cpp
          sublayers/attention.cpp sublayers/balancing.cpp sublayers/convolution.cpp sublayers/expert_projection.cpp
          sublayers/gated_convolution.cpp sublayers/latent_projection.cpp sublayers/layer_embedding.cpp
          sublayers/linear_attention.cpp sublayers/mlp.cpp sublayers/moe.cpp sublayers/projections.cpp
          sublayers/qkv_projection.cpp sublayers/shared_expert.cpp
  USES blocks
  LIBRARIES OpenMP::OpenMP_CXX)
zerotrain_hot_sources(initial_weights.cpp)
