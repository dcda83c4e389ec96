zerotrain_layer(checkpoint
  SOURCES adapter.cpp adapter_experts.cpp checkpoint.cpp checkpoint_folder.cpp checkpoint_writer.cpp export.cpp full_disk.cpp
          locate_model.cpp manifest.cpp merge.cpp model_description.cpp model_folder.cpp nf4_values.cpp
          pretrained.cpp quantized_load.cpp stored_model.cpp transfer.cpp vocabulary.cpp
          formats/coded_weights.cpp formats/deepspeed_import.cpp formats/pickle.cpp formats/safetensors.cpp formats/tensor_store.cpp
          formats/torch_file.cpp
  USES hub zero data
  LIBRARIES zlibstatic)
zerotrain_hot_sources(quantized_load.cpp)
