#include "cuda_fp16.h"
using namespace __cuda_bf16;
