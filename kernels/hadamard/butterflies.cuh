// Hadamard transforms of the values in one thread's registers.
#pragma once
#include "common/ptx.cuh"

// These are the sign bits of two 16-bit values, and a pair of ones for tensor cores.
constexpr u32 PAIR_SIGNS = 0x80008000;
template <class T>
constexpr u32 ONES = SAME<T, float16> ? 0x3c003c00 : 0x3f803f80;

// Gives lane 4g + t columns 2t and 2t + 1 of row g of Sylvester's matrix of order 8. An entry is negative
// where the numbers of its row and column share an odd count of bits.
template <class T>
DEVICE u32 sylvester_pair() {
  u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  u32 pair = ONES<T> ^ (__popc(t & g / 2) % 2 ? PAIR_SIGNS : 0);
  return pair ^ g << 31;  // the odd column has one more bit to share with an odd row
}

// Sylvester's transform by the butterflies whose strides run from FROM up to, but not including, TO.
template <int FROM, int TO, int N>
DEVICE void butterflies(float (&v)[N]) {
  if constexpr (FROM < TO) {
    UNROLL
    for (int pair = 0; pair < N / 2; pair++) {
      int i = pair / FROM * 2 * FROM + pair % FROM;
      float a = v[i], b = v[i + FROM];
      v[i] = add(a, b);
      v[i + FROM] = subtract(a, b);
    }
    butterflies<2 * FROM, TO>(v);
  }
}

// Bit j of a row is set where its column j is -1. With no rows the matrix is 1.
template <u32... ROWS>
struct SignMatrix {};

// Multiplies K values, STEP apart, by a matrix.
//
// Up to sign, four inputs have only eight signed sums. Every output picks one from each four, which takes
// K / 4 + 2 additions at most where the plain product takes K - 1.
template <int STEP, u32... ROWS>
DEVICE void multiply_by_matrix(float* v) {
  constexpr int K = sizeof...(ROWS);
  constexpr u32 rows[] = {ROWS...};
  float out[K];
  UNROLL
  for (int j = 0; j < K; j += 4) {
    float a = v[j * STEP], b = v[(j + 1) * STEP], c = v[(j + 2) * STEP], d = v[(j + 3) * STEP];
    float ab[] = {add(a, b), subtract(a, b)};
    float cd[] = {add(c, d), subtract(c, d)};
    float sums[8];  // bits 0, 1 and 2 of the index say whether b, c and d are subtracted from a
    UNROLL
    for (int s = 0; s < 8; s++) {
      bool minus_b = s & 1, minus_c = s & 2, minus_d = s & 4;
      float rest = cd[minus_c != minus_d];
      sums[s] = minus_c ? subtract(ab[minus_b], rest) : add(ab[minus_b], rest);
    }
    UNROLL
    for (int i = 0; i < K; i++) {
      bool negative = rows[i] >> j & 1;
      u32 unlike_a = negative ? ~rows[i] : rows[i];  // the columns whose sign is not that of a's
      float sum = sums[unlike_a >> (j + 1) & 7];
      if (j == 0) {
        out[i] = negative ? subtract(-0.f, sum) : sum;
      } else {
        out[i] = negative ? subtract(out[i], sum) : add(out[i], sum);
      }
    }
  }
  UNROLL
  for (int i = 0; i < K; i++) v[i * STEP] = out[i];
}

// Transforms the columns of a (N / RUN, RUN) array by kron(Sylvester, matrix).
template <int RUN, u32... ROWS, int N>
DEVICE void transform_columns(float (&v)[N], SignMatrix<ROWS...>) {
  constexpr int K = larger<int>(sizeof...(ROWS), 1);
  if constexpr (K > 1) {
    UNROLL
    for (int i = 0; i < N / K; i++) {
      int top_row = i / RUN * K, column = i % RUN;
      multiply_by_matrix<RUN, ROWS...>(v + top_row * RUN + column);
    }
  }
  butterflies<RUN * K, N>(v);
}
