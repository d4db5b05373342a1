using namespace __cuda_fp16;
