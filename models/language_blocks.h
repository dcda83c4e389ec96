// The blocks of a decoder-only language model. Between them pass the hidden states
// [tokens, width] and, with rotary positions, the table of each kind.
#pragma once

#include "models/layers.h"

namespace zerotrain {

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint);
std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index);
std::shared_ptr<Block> make_head_block(const Blueprint& blueprint);

}  // namespace zerotrain
