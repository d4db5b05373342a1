#pragma once
#include "emulator/narrow.hpp"

using __half = emulator::Narrow<emulator::FLOAT16>;
using __half2 = emulator::Pair<emulator::FLOAT16>;
using __half_raw = emulator::Raw<emulator::FLOAT16>;
using __half2_raw = emulator::RawPair<emulator::FLOAT16>;
using half = __half;
using half2 = __half2;

EMULATED_NARROW(__half, __half2, half)
