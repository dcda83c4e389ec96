#pragma once

#include "core/text.h"
#include "zerotrain/errors.h"

// Asserts a condition that only a bug in the calling code can break. Every build checks it.
#define ZEROTRAIN_ASSERT(condition) \
  ((condition)                      \
       ? void()                     \
       : throw ::zerotrain::Error("internal error in {}: {} is false", __func__, #condition))
