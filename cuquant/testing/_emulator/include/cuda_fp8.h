#include "cuda_bf16.h"
using namespace __cuda_fp8;
