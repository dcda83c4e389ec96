zerotrain_layer(objectives
  SOURCES answer_passes.cpp dataset_source.cpp distillation.cpp grpo_source.cpp objective.cpp objective_options.cpp
          pair_batch.cpp policy_loss.cpp preference.cpp reference_scores.cpp rollouts.cpp
          rewards/python_rewards.cpp rewards/reward_set.cpp rewards/reward_spec.cpp
  USES data engine generation)

set(reward_server_file ${PROJECT_SOURCE_DIR}/python/zerotrain/_rewards.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${reward_server_file})
file(READ ${reward_server_file} reward_server)
configure_file(rewards/reward_server.h.in generated/reward_server.h @ONLY)
target_include_directories(zerotrain_objectives PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
