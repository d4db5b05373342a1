// CuPy's complex numbers, by the textbook's formulas. Infinities and NaNs get no special care.
#pragma once

namespace thrust {

template <class T>
class alignas(2 * sizeof(T)) complex {
  T re, im;

 public:
  using value_type = T;

  complex() = default;
  EMULATED constexpr complex(const T& re, const T& im = T()) : re(re), im(im) {}
  template <class Other>
  EMULATED constexpr complex(const complex<Other>& z) : re(z.real()), im(z.imag()) {}

  EMULATED constexpr T real() const { return re; }
  EMULATED constexpr T imag() const { return im; }
  EMULATED void real(T value) { re = value; }
  EMULATED void imag(T value) { im = value; }

  EMULATED complex& operator+=(complex z) { return *this = *this + z; }
  EMULATED complex& operator-=(complex z) { return *this = *this - z; }
  EMULATED complex& operator*=(complex z) { return *this = *this * z; }
  EMULATED complex& operator/=(complex z) { return *this = *this / z; }
};

#define EMULATED_OF_COMPLEX(name, ...)             \
  template <class T>                               \
  auto name(complex<T> z) {                        \
    [[maybe_unused]] T x = z.real(), y = z.imag(); \
    return __VA_ARGS__;                            \
  }
// An operator of two complex numbers, or of one and a real number.
#define EMULATED_OF_TWO(name, ...)        \
  template <class T>                      \
  auto name(complex<T> a, complex<T> b) { \
    return __VA_ARGS__;                   \
  }                                       \
  template <class T>                      \
  auto name(complex<T> a, const T& b) {   \
    return name(a, complex<T>(b));        \
  }                                       \
  template <class T>                      \
  auto name(const T& a, complex<T> b) {   \
    return name(complex<T>(a), b);        \
  }

EMULATED_OF_COMPLEX(real, x);
EMULATED_OF_COMPLEX(imag, y);
EMULATED_OF_COMPLEX(abs, ::hypot(x, y));
EMULATED_OF_COMPLEX(arg, ::atan2(y, x));
EMULATED_OF_COMPLEX(norm, x* x + y * y);
EMULATED_OF_COMPLEX(conj, complex<T>(x, -y));
EMULATED_OF_COMPLEX(operator+, z);
EMULATED_OF_COMPLEX(operator-, complex<T>(-x, -y));

template <class T>
complex<T> polar(const T& radius, const T& angle = 0) {
  return {radius * ::cos(angle), radius * ::sin(angle)};
}

// Scaling by the divisor's size keeps its norm in range.
template <class T>
complex<T> __quotient(complex<T> a, complex<T> b) {
  T size = ::fabs(b.real()) + ::fabs(b.imag());
  complex<T> unit(b.real() / size, b.imag() / size);
  complex<T> product = complex<T>(a.real() / size, a.imag() / size) * conj(unit);
  return {product.real() / norm(unit), product.imag() / norm(unit)};
}

// As in NumPy, complex numbers are ordered by their real parts first.
EMULATED_OF_TWO(operator+, complex<T>(a.real() + b.real(), a.imag() + b.imag()));
EMULATED_OF_TWO(operator-, complex<T>(a.real() - b.real(), a.imag() - b.imag()));
EMULATED_OF_TWO(operator*, complex<T>(a.real() * b.real() - a.imag() * b.imag(),
                                      a.real() * b.imag() + a.imag() * b.real()));
EMULATED_OF_TWO(operator/, __quotient(a, b));
EMULATED_OF_TWO(operator==, bool(a.real() == b.real() && a.imag() == b.imag()));
EMULATED_OF_TWO(operator!=, bool(a.real() != b.real() || a.imag() != b.imag()));
EMULATED_OF_TWO(operator<, a.real() == b.real() ? a.imag() < b.imag() : a.real() < b.real());
EMULATED_OF_TWO(operator>, b < a);
EMULATED_OF_TWO(operator<=, a < b || a == b);
EMULATED_OF_TWO(operator>=, b <= a);

template <class T>
complex<T> __times_i(complex<T> z) {
  return {-z.imag(), z.real()};
}

// The larger part of the root is found first, so that nothing cancels.
template <class T>
complex<T> sqrt(complex<T> z) {
  T larger = ::sqrt((abs(z) + ::fabs(z.real())) / 2), smaller = larger ? ::fabs(z.imag()) / (2 * larger) : 0;
  if (z.real() < 0) return {smaller, ::copysign(larger, z.imag())};
  return {larger, ::copysign(smaller, z.imag())};
}

EMULATED_OF_COMPLEX(exp, polar(::exp(x), y));
EMULATED_OF_COMPLEX(log, complex<T>(::log(abs(z)), arg(z)));
EMULATED_OF_COMPLEX(log10, log(z) / ::log(T(10)));
EMULATED_OF_COMPLEX(sinh, complex<T>(::sinh(x) * ::cos(y), ::cosh(x) * ::sin(y)));
EMULATED_OF_COMPLEX(cosh, complex<T>(::cosh(x) * ::cos(y), ::sinh(x) * ::sin(y)));
EMULATED_OF_COMPLEX(tanh, complex<T>(::tanh(x), ::tan(y)) / complex<T>(1, ::tanh(x) * ::tan(y)));
EMULATED_OF_COMPLEX(sin, -__times_i(sinh(__times_i(z))));
EMULATED_OF_COMPLEX(cos, cosh(__times_i(z)));
EMULATED_OF_COMPLEX(tan, -__times_i(tanh(__times_i(z))));
EMULATED_OF_TWO(pow, a == T(0) ? complex<T>(b == T(0)) : exp(b * log(a)));

template <class T, emulator::Number Exponent>
  requires(!__is_same(T, Exponent))
auto pow(complex<T> base, Exponent exponent) {
  using Wider = decltype(T() + exponent);
  return pow(complex<Wider>(base), Wider(exponent));
}

}  // namespace thrust

using thrust::complex, thrust::real, thrust::imag, thrust::abs, thrust::arg, thrust::norm, thrust::conj;
using thrust::sin, thrust::cos, thrust::tan, thrust::sinh, thrust::cosh, thrust::tanh;
using thrust::sqrt, thrust::exp, thrust::log, thrust::log10, thrust::pow;

EMULATED_OF_COMPLEX(isnan, isnan(x) || isnan(y));
EMULATED_OF_COMPLEX(isinf, isinf(x) || isinf(y));
EMULATED_OF_COMPLEX(isfinite, isfinite(x) && isfinite(y));
EMULATED_OF_COMPLEX(rint, complex<T>(rint(x), rint(y)));

template <class T>
complex<T> min(complex<T> a, complex<T> b) {
  return isnan(b) || b < a ? b : a;
}

template <class T>
complex<T> max(complex<T> a, complex<T> b) {
  return isnan(b) || a < b ? b : a;
}

template <class T>
constexpr emulator::Element emulator::ELEMENT<complex<T>> = {'c', sizeof(T), 2};
