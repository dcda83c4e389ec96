zerotrain_layer(checkpoint
  SOURCES export/export.cpp export/merge.cpp export/model_folder.cpp export/serving.cpp
          formats/deepspeed_files.cpp formats/deepspeed_import.cpp formats/deepspeed_progress.cpp
          formats/pickle.cpp formats/quantized_weights.cpp formats/safetensors.cpp
          formats/tensor_store.cpp formats/torch_file.cpp
          pretrained/adapter.cpp pretrained/adapter_experts.cpp pretrained/locate_model.cpp
          pretrained/model_description.cpp pretrained/nf4_values.cpp pretrained/stored_model.cpp
          pretrained/vocabulary.cpp pretrained/weight_files.cpp
          saving/checkpoint.cpp saving/checkpoint_folder.cpp saving/checkpoint_writer.cpp saving/full_disk.cpp
          saving/manifest.cpp
  USES hub data engine
  LIBRARIES zlibstatic)
