// A kernel to ask the driver about, where a question about the device needs one. It is never launched.
extern "C" __global__ void empty() {}
