// Lets Python call a kernel, and tells it the kernel's parameters.
#pragma once
#include "emulator/runtime.hpp"

namespace emulator {

// As NumPy names the kinds of dtypes. "V" is a struct, and "O" a pointer.
template <class T>
constexpr char KIND = __is_class(T) || __is_union(T) ? 'V' : 'i';
template <class T>
constexpr char KIND<T*> = 'O';
template <>
constexpr char KIND<float> = 'f';
template <>
constexpr char KIND<double> = 'f';

// What a pointer points to: `lanes` numbers of one kind and size. "E" is bfloat16, "c" the parts of a
// complex number, and "V" anything else.
struct Element {
  int kind = 'V', size = 0, lanes = 0;
};

template <class T>
constexpr Element ELEMENT = {};
template <class T>
  requires(!__is_class(T) && requires(T value) { +value * 1; })
constexpr Element ELEMENT<T> = {KIND<T> == 'i' && T(-1) > T(0) ? 'u' : KIND<T>, sizeof(T), 1};

template <class T>
constexpr Element POINTEE = {};
template <class T>
constexpr Element POINTEE<T*> = ELEMENT<T>;
template <class T>
constexpr Element POINTEE<const T*> = ELEMENT<T>;
template <class T>
constexpr Element POINTEE<volatile T*> = ELEMENT<T>;
template <class T>
constexpr Element POINTEE<const volatile T*> = ELEMENT<T>;

// No kernel takes a reference, but every function that is extern "C" is exported.
template <class T>
struct Referred {
  using Type = T;
};
template <class T>
struct Referred<T&> : Referred<T> {};

template <class Function>
struct Signature;

template <class Result, class... Parameters>
struct Signature<Result (*)(Parameters...)> {
  using Kernel = Result (*)(Parameters...);
  static constexpr int __table[] = {sizeof...(Parameters),       sizeof(Parameters)...,
                                    KIND<Parameters>...,         POINTEE<Parameters>.kind...,
                                    POINTEE<Parameters>.size..., POINTEE<Parameters>.lanes...};

  struct Call {
    Call(Kernel kernel, Parameters&... values) { kernel(values...); }
  };

  // As in cuLaunchKernel, there is a pointer to each. Braces evaluate from left to right.
  static void call(Kernel kernel, void** values) {
    Call{kernel, *static_cast<Referred<Parameters>::Type*>(*values++)...};
  }
};

}  // namespace emulator

#define EXPORT(label, ...)                                                       \
  extern "C" EMULATOR_API const int* emulator_signature_##label() {              \
    return emulator::Signature<decltype(+(__VA_ARGS__))>::__table;               \
  }                                                                              \
  extern "C" EMULATOR_API void emulator_entry_##label(void** values) {           \
    emulator::Signature<decltype(+(__VA_ARGS__))>::call(+(__VA_ARGS__), values); \
  }
