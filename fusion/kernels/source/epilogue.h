// What a convolution does around its dot products. Bias and Z seed the sums, so that their loads
// overlap the first tile's; the rest of each layer's formula is a generated struct, and the last one's is `Ending`.
#pragma once
#include "place.h"

using Stored = Element;

struct alignas(8) Epilogue {
    Output<Element> y;
    Input<Element> bias, z, slope, scale, shift, residual;
    int y_pitch, z_pitch, residual_pitch;  // elements from one pixel to the next
    float parameters[2];
};

template <int N> DEVICE void add_bias(const Epilogue& e, Place at, float* sums) {
    add_to(sums, e.bias.read<N>(at.channel));
}
// In the place of the sums, with no branch. `other` is any tensor, for a load that reads nothing.
template <int N> DEVICE void seed_with_bias(const Epilogue& e, Input<Element> other, Place at, float* sums, bool is_wanted) {
    const auto bias = convert<float>(load_or_zero<N>(e.bias ? e.bias : other, at.channel, e.bias && is_wanted));
    UNROLL for (int i = 0; i < N; ++i) sums[i] = bias[i];
}
template <int N> DEVICE void add_z(const Epilogue& e, Place at, float* sums) {
    add_to(sums, e.z.read<N>(at.index(e.z_pitch)));
}

// Loads that no branch guards can all be under way together.
template <class Form, int N> DEVICE Pack<float, N> finished(const Epilogue& e, Place at, const float* sums) {
    Pack<float, N> slope{}, scale{}, shift{}, residual{}, y;
    if constexpr (Form::HAS_SLOPE) slope = e.slope.read<N>(at.channel);
    if constexpr (Form::HAS_SCALE) scale = e.scale.read<N>(at.channel);
    if constexpr (Form::HAS_SHIFT) shift = e.shift.read<N>(at.channel);
    if constexpr (Form::HAS_RESIDUAL) residual = e.residual.read<N>(at.index(e.residual_pitch));
    UNROLL for (int i = 0; i < N; ++i)
        y[i] = Form::of(sums[i], slope[i], scale[i], shift[i], residual[i], e.parameters[0], e.parameters[1]);
    return y;
}

template <int N> DEVICE void finish_and_store(const Epilogue& e, Place at, const float* sums, bool is_real = true) {
    const auto y = finished<Ending, N>(e, at, sums);
    if constexpr (Ending::IS_GATED) {
        Pack<float, N / 2> products;
        UNROLL for (int i = 0; i < N / 2; ++i) products[i] = y[2 * i] * sums[2 * i + 1];
        e.y.store_if(is_real, Place{at.pixel, at.column / 2}.index(e.y_pitch), products);
    } else {
        e.y.store_if(is_real, at.index(e.y_pitch), y);
    }
}
