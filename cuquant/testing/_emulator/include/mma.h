// nvcuda::wmma. Each lane holds a run of a matrix's elements, in row-major order. A GPU's order is
// unspecified.
#pragma once
#include "cuda_bf16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace precision {
struct tf32;
}

template <class T>
struct __Stored {
  using Type = T;
};
template <>
struct __Stored<precision::tf32> : __Stored<float> {};

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M * N == 256 && M >= 8 && N >= 8 ? K == 16 || (K == 8 && M == N) : M == 8 && N == 8 && K == 4,
                "wmma has no such shape");

  using element_type = T;
  using storage_element_type = __Stored<T>::Type;
  static constexpr int __ROWS = __is_same(Use, matrix_b) ? K : M, __COLS = __is_same(Use, matrix_a) ? K : N;
  static constexpr int __RUN = __ROWS * __COLS / 32;
  // A GPU's operands of half have 16 elements in every shape, some of which repeat.
  static constexpr int num_elements = __is_same(T, half) && !__is_same(Use, accumulator) ? 16 : __RUN;
  static constexpr int num_storage_elements = num_elements;

  storage_element_type x[num_elements];
};

// The whole warp must make each call, with the same arguments.
EMULATED void __meet(emulator::Word argument = 0) {
  emulator::Lanes lanes = emulator::gather(~0u, argument);
  if (lanes.mask != ~0u) emulator::fail("a wmma call that only some lanes of a warp make");
  if (lanes.values[0] != argument) emulator::fail("a wmma call whose arguments differ between lanes");
}

template <class T>
EMULATED void __check_matrix(const T* matrix, unsigned stride) {
  constexpr size_t ALIGNMENT = sizeof(T) == 1 ? 16 : 32;
  __meet(size_t(matrix) ^ size_t(stride) << 48);
  if (size_t(matrix) % ALIGNMENT || stride * sizeof(T) % 16) emulator::fail("a misaligned matrix for wmma");
}

// Where the element i of this lane's fragment lies in memory.
template <class Fragment>
EMULATED size_t __offset(int i, size_t stride, layout_t layout) {
  int element = emulator::lane() * Fragment::__RUN + i % Fragment::__RUN;
  int row = element / Fragment::__COLS, col = element % Fragment::__COLS;
  return layout == mem_row_major ? row * stride + col : col * stride + row;
}

template <class Fragment>
EMULATED void fill_fragment(Fragment& fragment, const typename Fragment::storage_element_type& value) {
  for (int i = 0; i < Fragment::num_elements; i++) fragment.x[i] = value;
}

template <class Fragment>
EMULATED void load_matrix_sync(Fragment& fragment, const typename Fragment::storage_element_type* matrix,
                               unsigned stride, layout_t layout) {
  __check_matrix(matrix, stride);
  for (int i = 0; i < Fragment::num_elements; i++)
    fragment.x[i] = matrix[__offset<Fragment>(i, stride, layout)];
}

template <class Use, int M, int N, int K, class T, class Layout>
  requires(!__is_same(Layout, void))
EMULATED void load_matrix_sync(fragment<Use, M, N, K, T, Layout>& operand,
                               const typename __Stored<T>::Type* matrix, unsigned stride) {
  load_matrix_sync(operand, matrix, stride, __is_same(Layout, row_major) ? mem_row_major : mem_col_major);
}

template <int M, int N, int K, class T>
EMULATED void store_matrix_sync(T* matrix, const fragment<accumulator, M, N, K, T>& sums, unsigned stride,
                                layout_t layout) {
  __check_matrix(matrix, stride);
  for (int i = 0; i < sums.num_elements; i++)
    matrix[__offset<fragment<accumulator, M, N, K, T>>(i, stride, layout)] = sums.x[i];
}

constexpr unsigned __TF32_BITS = 0xffffe000;

// Ties round away from zero.
inline float __float_to_tf32(float value) {
  return isfinite(value) ? __uint_as_float(__float_as_uint(value) + 0x1000 & __TF32_BITS) : value;
}

// All of an operand, as doubles, which hold each of its types exactly.
template <class Fragment>
struct __Whole {
  emulator::Lanes runs[Fragment::__RUN];

  EMULATED __Whole(const Fragment& own) {
    for (int i = 0; i < Fragment::__RUN; i++) {
      double value = own.x[i];
      if constexpr (__is_same(typename Fragment::element_type, precision::tf32))
        value = __uint_as_float(__float_as_uint(own.x[i]) & __TF32_BITS);
      runs[i] = emulator::gather(~0u, __double_as_longlong(value));
    }
  }

  EMULATED double at(int row, int col) const {
    int element = row * Fragment::__COLS + col;
    return __builtin_bit_cast(double, runs[element % Fragment::__RUN].values[element / Fragment::__RUN]);
  }
};

// Each sum is rounded once.
template <int M, int N, int K, class D, class T, class LayoutA, class LayoutB, class C>
EMULATED void mma_sync(fragment<accumulator, M, N, K, D>& d, const fragment<matrix_a, M, N, K, T, LayoutA>& a,
                       const fragment<matrix_b, M, N, K, T, LayoutB>& b,
                       const fragment<accumulator, M, N, K, C>& c, bool saturates = false) {
  __meet();
  __Whole whole_a(a);
  __Whole whole_b(b);
  for (int i = 0; i < d.num_elements; i++) {
    int element = emulator::lane() * d.num_elements + i;
    double sum = c.x[i];
    for (int k = 0; k < K; k++) sum += whole_a.at(element / N, k) * whole_b.at(k, element % N);
    if constexpr (__is_same(D, int)) {
      d.x[i] = saturates ? int(sum) : int(static_cast<long long>(sum));
    } else {
      d.x[i] = D(sum);
    }
  }
}

}  // namespace nvcuda::wmma
