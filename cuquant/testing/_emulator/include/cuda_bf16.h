#pragma once
#include "cuda_fp16.h"

using __nv_bfloat16 = emulator::Narrow<emulator::BFLOAT16>;
using __nv_bfloat162 = emulator::Pair<emulator::BFLOAT16>;
using __nv_bfloat16_raw = emulator::Raw<emulator::BFLOAT16>;
using __nv_bfloat162_raw = emulator::RawPair<emulator::BFLOAT16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

EMULATED_NARROW(__nv_bfloat16, __nv_bfloat162, bfloat16)
