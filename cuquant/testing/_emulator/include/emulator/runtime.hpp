// What the runtime offers kernels. No standard header: one kernel then builds in a tenth of a second.
#pragma once

#define EMULATED inline __attribute__((always_inline))  // so that a fault has the caller's line
#define EMULATOR_API __attribute__((visibility("default")))

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

// Constants, except to the runtime.
#ifndef EMULATOR_RUNTIME
extern EMULATOR_API const uint3 threadIdx, blockIdx;
extern EMULATOR_API const dim3 blockDim, gridDim;
#endif

namespace emulator EMULATOR_API {

using Word = unsigned long long;
using Size = __SIZE_TYPE__;

[[noreturn]] void fail(const char* kind);

unsigned block_barrier(bool vote = false);  // returns the count of votes
void warp_barrier(unsigned mask);

// These wait for the lanes of `mask`, and order no memory. A lane that takes no part offers garbage.
struct Lanes {
  Word values[32];
  unsigned mask;
};
unsigned lane();
Word shuffle(unsigned mask, Word value, unsigned source);
unsigned ballot(unsigned mask, bool vote);
Lanes gather(unsigned mask, Word value);
unsigned converged_lanes();

// A monotonic atomic moves a word only one way, as atomicMax does.
enum class Use : unsigned char { Read, Write, Atomic, Monotonic, CompareAndSwap };
enum class Scope : unsigned char { Thread, Block, Device };  // of an atomic or a fence
void check(const void* address, Size size, Use use);
void check_unchanged(const void* address);  // after a read of it
void fence(Scope scope);
void check_launch_bounds(unsigned most_threads, unsigned = 0, unsigned = 0);

// From the one to the other, nothing else runs or is checked.
void begin_atomic(const void* address, Size size, Use use, Scope scope);
void end_atomic(bool counts);  // as atomicAdd does, where an atomic that polls or locks does not

// A float format of 8 or 16 bits. No subnormal is flushed on the way to or from it.
struct Format {
  int bits, mantissa;
  bool has_infinity;
};
enum class Rounding { Nearest, TowardZero, Up, Down };
unsigned encode(double value, Format format, Rounding rounding, bool saturating);
double decode(unsigned code, Format format);
double widened(float value);

// The bits of the integer that a GPU makes of a float, or of a double. It rounds toward zero, and saturates.
Word to_integer(double value, bool from_double, int bits, bool is_signed);

}  // namespace emulator EMULATOR_API
