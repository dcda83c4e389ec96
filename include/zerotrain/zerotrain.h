// All of the public API. docs/guides/api.md is the guide to it.
#pragma once

#include "zerotrain/commands.h"
#include "zerotrain/engine.h"
#include "zerotrain/module_block.h"
#include "zerotrain/process.h"
#include "zerotrain/tokens.h"
