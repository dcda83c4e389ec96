#pragma once

#include "core/text.h"
#include "zerotrain/errors.h"

// For conditions that only a fault in the calling code can break. Checked in every build.
#define ZEROTRAIN_ASSERT(condition) \
  ((condition)                      \
       ? void()                     \
       : throw ::zerotrain::Error("internal error in {}: {} is false", __func__, #condition))
