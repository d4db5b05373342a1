// CuPy's way to give kernels a std namespace.
#pragma once
#include "standard/limits.hpp"
#include "standard/utility.hpp"
