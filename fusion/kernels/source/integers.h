// What a layer of integers does around its dot products: how it takes its input, and the generated
// chain of elementwise operators that its sums go through.
//
// x's levels are of type Level. They are Stored so, or as floats that are quantized as they are read.
#pragma once
#include "place.h"
#include "range.h"

constexpr bool QUANTIZES_INPUT = SAME<Stored, float>;

struct alignas(8) Epilogue {
    Output<Result> y;
    Output<int> sums;  // if given, it takes the sums in the place of y: that is how a GPU is checked
    Input<float> x_scale;
    Input<Level> x_zero;  // or else `known_x_zero`
    Input<Weight> weight_zeros;
    Input<int> weight_sums;
    Input<char> operands[8];  // of the types that the generated code names
    Range range;
    int known_x_zero;
    int padding;  // terms at the end of the depth that are 0 in both x and the weights
    int y_pitch, pitches[8];
    float parameters[32];
};

struct Levels {
    Input<Stored> x;
    int zero;
    float boost = 1.0f, scale = 1.0f;

    DEVICE Levels(Input<Stored> x, const Epilogue& e) : x(x), zero(e.x_zero ? e.x_zero[0] : e.known_x_zero) {
        if constexpr (QUANTIZES_INPUT) {
            boost = e.x_scale[0] < 0x1p-60f ? 0x1p64f : 1.0f;  // so that the scale has a reciprocal
            scale = e.x_scale[0] * boost;
        }
    }
    DEVICE Rounded<Level> quantized(float value) const { return quantize<Level>(value * boost, scale, zero); }
};

// N of x on their way from memory. Floats take several loads.
template <int N> class StoredLoad {
    static constexpr int VECTOR = lesser<int>(N, 16 / sizeof(Stored));
    LoadOrZero<Stored, VECTOR> loads[N / VECTOR];

public:
    DEVICE void start(Input<Stored> x, int start, int offset, bool is_present) {
        UNROLL for (int i = 0; i < N / VECTOR; ++i) loads[i].start(x, start, offset + i * VECTOR, is_present);
    }
    DEVICE Pack<Stored, N> result() const {
        Words<VECTOR * sizeof(Stored)> words[N / VECTOR];
        UNROLL for (int i = 0; i < N / VECTOR; ++i) words[i] = loads[i].result();
        return bit_cast<Pack<Stored, N>>(words);
    }
};

// The chain's operands at one place. The first is the sums.
template <int N> struct OperandsAt {
    const Epilogue& e;
    Place at;
    Pack<int, N> sums;

    template <class T, int INDEX> DEVICE Pack<T, N> get() const {
        const Input<T> data = {reinterpret_cast<const T*>(e.operands[INDEX].data)};
        if constexpr (INDEX == 0) return sums;
        else if constexpr (PER_ELEMENT >> INDEX & 1) return data.template load<N>(at.index(e.pitches[INDEX]));
        else if constexpr (PER_CHANNEL >> INDEX & 1) return data.template load<N>(at.channel);
        else return repeated<T, N>(data[0]);
    }
};

template <int N> DEVICE void finish_and_store(const Epilogue& e, Place at, Pack<int, N> sums, bool is_real, Reach& reach) {
    const auto y = compute<N>(OperandsAt<N>{e, at, sums}, e.parameters);
    if (!is_real) return;
    e.y.store(at.index(e.y_pitch), y);
    if constexpr (FINDS_RANGE) UNROLL for (int i = 0; i < N; ++i) reach.cover(y[i]);
}

// `each_place(visit)` calls `visit(sums, place, is_real)`, and `whole(sums, place)` completes those sums.
template <int N, class EachPlace, class Whole> DEVICE Reach finish(const Epilogue& e, EachPlace each_place, Whole whole) {
    Reach reach;
    if (e.sums)
        each_place([&](const int* sums, Place at, bool is_real) {
            if (is_real) e.sums.store(at.index(e.y_pitch), whole(sums, at));
        });
    else
        each_place([&](const int* sums, Place at, bool is_real) INLINED {
            finish_and_store(e, at, whole(sums, at), is_real, reach);
        });
    return reach;
}
