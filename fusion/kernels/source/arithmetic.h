// The functions that generated formulas and reductions call, beyond those of kernel.h.
#pragma once
#include "kernel.h"

DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }

// A NaN on either side wins.
template <class T> DEVICE T maximum(T a, T b) { return b > a || b != b ? b : a; }
template <class T> DEVICE T minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T, int N> DEVICE Pack<T, N> maxima(Pack<T, N> a, const Pack<T, N>& b) {
    if constexpr (SAME<T, f16> && N % 2 == 0) {
        auto pairs = bit_cast<Pack<Pack<f16, 2>, N / 2>>(a);
        UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = pair_maxima(pairs[i], bit_cast<decltype(pairs)>(b)[i]);
        return bit_cast<Pack<T, N>>(pairs);
    } else {
        UNROLL for (int i = 0; i < N; ++i) a[i] = convert<T>(maximum(convert<float>(a[i]), convert<float>(b[i])));
        return a;
    }
}
template <class T> DEVICE T relu(T x) { return x < 0 ? 0 : x; }
template <class T> DEVICE T magnitude(T x) { return x < 0 ? -x : x; }
DEVICE float magnitude(float x) { return fabsf(x); }
template <class T> DEVICE T sign_of(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// Integers divide towards zero. The two cases that trap on a CPU have results: x / 0 is 0, and MIN / -1 wraps.
template <class T> DEVICE T quotient(T a, T b) { return b == 0 ? 0 : b < 0 && b == T(-1) ? -a : a / b; }
DEVICE float quotient(float a, float b) { return a / b; }
template <class T> DEVICE T remainder_like_dividend(T a, T b) { return b == 0 ? 0 : a - quotient(a, b) * b; }
DEVICE float remainder_like_dividend(float a, float b) { return fmodf(a, b); }
template <class T> DEVICE T modulo(T a, T b, bool is_like_dividend) {
    const T rest = remainder_like_dividend(a, b);
    return !is_like_dividend && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE float log_add_exp(float a, float b) {
    return maximum(a, b) + log1pf(a == b ? 1.0f : expf(-fabsf(a - b)));  // equal infinities have no difference
}

// As exact as a result of type T needs.
template <class T> DEVICE float exponential(float x) { return SAME<T, f16> ? quick_exp2(x * 1.4426950408889634f) : expf(x); }
