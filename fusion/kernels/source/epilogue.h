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

// With no bias it reads the weights and drops them, since a branch would cost more.
template <int N> DEVICE Pack<float, N> bias_of(const Epilogue& e, Input<Element> weights, int channel, bool is_wanted = true) {
    const Input<Element> source = e.bias ? Input<Element>(e.bias) : weights;
    auto words = bit_cast<Words<N * sizeof(Element)>>(source.load<N>(channel));
    if (!e.bias || !is_wanted) words = {};
    return convert<float>(bit_cast<Pack<Element, N>>(words));
}
template <int N> DEVICE void add_z(const Epilogue& e, Place at, float* sums) {
    add_to(sums, e.z.read<N>(at.index(e.z_pitch)));
}

// The formula for N channels. Loads that no branch guards can all be under way together.
template <class Form, int N> class Finisher {
    const Epilogue& e;
    Pack<float, N> slope{}, scale{}, shift{};

public:
    DEVICE Finisher(const Epilogue& e, int channel) : e(e) {
        if constexpr (Form::HAS_SLOPE) slope = e.slope.read<N>(channel);
        if constexpr (Form::HAS_SCALE) scale = e.scale.read<N>(channel);
        if constexpr (Form::HAS_SHIFT) shift = e.shift.read<N>(channel);
    }
    DEVICE Pack<float, N> operator()(const float* sums, Place at = {}) const {
        Pack<float, N> residual{}, y;
        if constexpr (Form::HAS_RESIDUAL) residual = e.residual.read<N>(at.index(e.residual_pitch));
        UNROLL for (int i = 0; i < N; ++i)
            y[i] = Form::of(sums[i], slope[i], scale[i], shift[i], residual[i], e.parameters[0], e.parameters[1]);
        return y;
    }
    // That of integers.h chooses here between two ways.
    template <class Use> DEVICE void apply(Use use) const { use(*this); }
};

template <int N> DEVICE void finish_and_store(const Epilogue& e, Place at, const float* sums, bool is_real = true) {
    const auto y = Finisher<Ending, N>(e, at.channel)(sums, at);
    if constexpr (Ending::IS_GATED) {
        Pack<float, N / 2> products;
        UNROLL for (int i = 0; i < N / 2; ++i) products[i] = y[2 * i] * sums[2 * i + 1];
        e.y.store_if(is_real, Place{at.pixel, at.column / 2}.index(e.y_pitch), products);
    } else {
        e.y.store_if(is_real, at.index(e.y_pitch), y);
    }
}
