// What halo.h and separable.h leave to the kind of number, for floats.
#pragma once
#include "block_gemm.h"
#include "epilogue.h"

template <int N, bool IS_PADDED, bool READ_AGAIN> using InputCopy = TileCopy<Element, N, READ_AGAIN>;
using LayerInput = Input<Element>;
DEVICE LayerInput input_of(Input<Stored> x, const Epilogue&) { return x; }

template <int PIXEL_BLOCKS, int FILTER_BLOCKS> using LayerProducts = PlainProducts<PIXEL_BLOCKS, FILTER_BLOCKS>;
template <int N, class Tile, class ChannelOf> DEVICE void subtract_zeros(const Epilogue&, Tile&, int, ChannelOf) {}

template <int N, class EachPlace> DEVICE void seed_with_z(const Epilogue& e, EachPlace each_place) {
    if (e.z) each_place([&](float* sums, Place at, bool) { add_z<N>(e, at, sums); });
}

// One of a picture, from what was loaded of it.
template <int CHANNELS> DEVICE Pack<Element, 4> pixel_of(const Pack<Stored, 4>& stored, LayerInput, bool) { return stored; }

// A result, as it waits in the LDS for a depthwise layer or a pool; as a term of a product; and in memory.
using Cell = Element;
template <class T, int N> DEVICE Pack<Cell, N> as_cells(const Pack<T, N>& results, int) { return convert<Cell>(results); }
template <int N> DEVICE auto as_terms(const Pack<float, N>& results) {
    return bit_cast<Words<N * sizeof(Element)>>(convert<Element>(results));
}
template <int N> DEVICE Pack<float, N> settled(const Pack<float, N>& results) { return results; }

// What stands for 0 in a layer's input.
DEVICE int zero_of(const Epilogue&) { return 0; }
template <int N> DEVICE Words<N * sizeof(Element)> padding_of(const Epilogue&) { return {}; }

// A depthwise layer's weights, and its sums.
template <int N> struct TapCentring {
    DEVICE void start(const Epilogue&, int, bool) {}
    DEVICE Pack<float, N> operator()(Words<N * sizeof(Element)> words) const {
        return convert<float>(bit_cast<Pack<Element, N>>(words));
    }
};
using Bias = Element;
DEVICE float first_sum(float bias) { return bias; }
DEVICE float last_sum(float sum, float) { return sum; }
