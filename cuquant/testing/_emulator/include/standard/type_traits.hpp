// The traits of <cuda/std/type_traits> that kernels use.
#pragma once
#include "standard/stdint.h"

namespace std {

template <class T, T VALUE>
struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = VALUE;

  constexpr operator T() const { return VALUE; }
  constexpr T operator()() const { return VALUE; }
};

template <bool VALUE>
using bool_constant = integral_constant<bool, VALUE>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class...>
using void_t = void;

template <class T>
struct type_identity {
  using type = T;
};

template <class T>
T&& declval();

template <bool CONDITION, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> : type_identity<T> {};
template <bool CONDITION, class T = void>
using enable_if_t = enable_if<CONDITION, T>::type;

template <bool CONDITION, class T, class Otherwise>
struct conditional : type_identity<T> {};
template <class T, class Otherwise>
struct conditional<false, T, Otherwise> : type_identity<Otherwise> {};
template <bool CONDITION, class T, class Otherwise>
using conditional_t = conditional<CONDITION, T, Otherwise>::type;

#define EMULATED_CHANGE(name, ...)             \
  template <class T>                           \
  struct name : type_identity<__VA_ARGS__> {}; \
  template <class T>                           \
  using name##_t = name<T>::type;
#define EMULATED_REMOVAL(name, pattern) \
  template <class T>                    \
  struct name<pattern> : type_identity<T> {};
#define EMULATED_TRAIT(name, ...)        \
  template <class T>                     \
  constexpr bool name##_v = __VA_ARGS__; \
  template <class T>                     \
  struct name : bool_constant<name##_v<T>> {};
#define EMULATED_RELATION(name, ...)     \
  template <class A, class B>            \
  constexpr bool name##_v = __VA_ARGS__; \
  template <class A, class B>            \
  struct name : bool_constant<name##_v<A, B>> {};

EMULATED_CHANGE(remove_const, T);
EMULATED_REMOVAL(remove_const, const T);
EMULATED_CHANGE(remove_volatile, T);
EMULATED_REMOVAL(remove_volatile, volatile T);
EMULATED_CHANGE(remove_reference, T);
EMULATED_REMOVAL(remove_reference, T&);
EMULATED_REMOVAL(remove_reference, T&&);
EMULATED_CHANGE(remove_pointer, T);
EMULATED_REMOVAL(remove_pointer, T*);
EMULATED_REMOVAL(remove_pointer, T* const);
EMULATED_CHANGE(remove_cv, remove_const_t<remove_volatile_t<T>>);
EMULATED_CHANGE(remove_cvref, remove_cv_t<remove_reference_t<T>>);
EMULATED_CHANGE(add_const, const T);
EMULATED_CHANGE(add_pointer, remove_reference_t<T>*);
EMULATED_CHANGE(underlying_type, __underlying_type(T));

template <class T>
T __decayed(T);
EMULATED_CHANGE(decay, decltype(__decayed(declval<T>())));

template <class T, class... Choices>
constexpr bool __is_among = (__is_same(remove_cv_t<T>, Choices) || ...);

EMULATED_RELATION(is_same, __is_same(A, B));
EMULATED_RELATION(is_base_of, __is_base_of(A, B));
EMULATED_RELATION(is_convertible, requires(void (*take)(B)) { take(declval<A>()); });
EMULATED_TRAIT(is_void, __is_among<T, void>);
EMULATED_TRAIT(is_floating_point, __is_among<T, float, double, long double>);
EMULATED_TRAIT(
    is_unsigned,
    __is_among<T, bool, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>);
EMULATED_TRAIT(is_signed,
               is_floating_point_v<T> || __is_among<T, char, signed char, short, int, long, long long>);
EMULATED_TRAIT(is_arithmetic, is_signed_v<T> || is_unsigned_v<T>);
EMULATED_TRAIT(is_integral, is_arithmetic_v<T> && !is_floating_point_v<T>);
EMULATED_TRAIT(is_const, !__is_same(T, remove_const_t<T>));
EMULATED_TRAIT(is_volatile, !__is_same(T, remove_volatile_t<T>));
EMULATED_TRAIT(is_pointer, !__is_same(T, remove_pointer_t<T>));
EMULATED_TRAIT(is_reference, !__is_same(T, remove_reference_t<T>));
EMULATED_TRAIT(is_enum, __is_enum(T));
EMULATED_TRAIT(is_class, __is_class(T));
EMULATED_TRAIT(is_trivially_copyable, __is_trivially_copyable(T));

// The one of these five that has the rank of the integer T.
template <class T, class Char, class Short, class Int, class Long, class LongLong>
using __of_rank = conditional_t<
    sizeof(T) == 1, Char,
    conditional_t<sizeof(T) == 2, Short,
                  conditional_t<sizeof(T) == 4, Int,
                                conditional_t<__is_among<T, long, unsigned long>, Long, LongLong>>>>;

EMULATED_CHANGE(make_signed, __of_rank<T, signed char, short, int, long, long long>);
EMULATED_CHANGE(make_unsigned,
                __of_rank<T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>);

template <class T, class... More>
struct common_type : decay<T> {};
template <class A, class B, class... More>
struct common_type<A, B, More...> : common_type<decltype(true ? declval<A>() : declval<B>()), More...> {};
template <class... T>
using common_type_t = common_type<T...>::type;

}  // namespace std
