zerotrain_layer(zero
  SOURCES buffer_pool.cpp flat_buffer.cpp gradients.cpp group.cpp input_stash.cpp layout.cpp loss_scaler.cpp
          offload_copier.cpp optimizer.cpp quantized_load.cpp rounding.cpp tile_accumulator.cpp transfer.cpp
          weights.cpp
  USES comm)
zerotrain_hot_sources(quantized_load.cpp)
