// Between floats and the integer levels that stand for them, rounded as ONNX Runtime's CPU does.
// One level that differs changes thousands in the layers after it, so each rounding here is deliberate.
#pragma once
#include "kernel.h"

template <class T> constexpr float LOWEST = T(-1) < 0 ? -(1 << (8 * sizeof(T) - 1)) : 0;
template <class T> constexpr float HIGHEST = LOWEST<T> + ((1 << 8 * sizeof(T)) - 1);

// Adding this rounds to the nearest even integer, and leaves it in the low bits. Conversions are slower.
constexpr float ROUNDER = 12582912.0f;

// A level of type T, yet to be rounded. Whatever reads it next takes it as a T, or as a float.
template <class T> struct alignas(16) Rounded {
    float steps, zero;
    bool is_in_range = false, has_zero = true;  // both known when it is compiled

    // A NaN gives the lowest level.
    DEVICE float biased() const {
        return (is_in_range ? steps : saturate(steps, LOWEST<T> - zero, HIGHEST<T> - zero)) + ROUNDER;
    }
    // An odd zero point may come only after the rounding, or ties would go the other way.
    DEVICE float unsaturated() const { return has_zero ? steps + ROUNDER + (zero - ROUNDER) : steps; }
    DEVICE int in_low_bits() const { return bit_cast<int>(biased() + zero); }
    DEVICE operator T() const { return static_cast<T>(in_low_bits()); }
    DEVICE float less(float other_zero) const { return biased() + (zero - other_zero - ROUNDER); }
};

template <class T, int N> DEVICE Pack<T, N> settled(const Pack<T, N>& results) { return results; }
template <class T, int N> DEVICE Pack<T, N> settled(const Pack<Rounded<T>, N>& levels) {
    if constexpr (sizeof(T) == 1 && N % 4 == 0) {
        Pack<unsigned, N / 4> words;
        UNROLL for (int i = 0; i < N / 4; ++i) words[i] = four_bytes<(LOWEST<T> < 0)>(levels.items + 4 * i);
        return bit_cast<Pack<T, N>>(words);
    } else {
        Pack<T, N> stored;
        UNROLL for (int i = 0; i < N; ++i) stored[i] = levels[i];
        return stored;
    }
}

template <class T> DEVICE float level_less(Rounded<T> level, float zero) { return level.less(zero); }
template <class T> DEVICE float level_less(T level, float zero) { return float_of(level) - zero; }

template <class Level> DEVICE float dequantize(Level level, float scale, float zero) {
    return rounded_product(level_less(level, zero), scale);
}

// `steps` have been divided by the scale.
template <class T> DEVICE Rounded<T> round_to(float steps, float zero) { return {steps, zero}; }

// For a positive scale whose reciprocal is a normal number. One correction makes the product the quotient.
template <class T> DEVICE Rounded<T> quantize(float x, float scale, float reciprocal, float zero) {
    x = saturate(x, (LOWEST<T> - zero) * scale, (HIGHEST<T> - zero) * scale);
    const float guess = x * reciprocal;
    return {fmaf(fmaf(-guess, scale, x), reciprocal, guess), zero, true};
}

// Dequantizing, adding and quantizing, in two FMAs. Adding -0 takes no instruction.
template <class T, class A, class B> DEVICE Rounded<T> quantized_sum(A a, float a_ratio, B b, float b_ratio, float offset) {
    return {fmaf(level_less(a, 0.0f), a_ratio, fmaf(level_less(b, 0.0f), b_ratio, offset)), -0.0f, false, false};
}
