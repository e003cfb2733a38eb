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
    Input<int> bias, weight_sums;  // if x_zero is known, the first has taken in the second
    Input<char> operands[8];  // of the types that the generated code names
    Range range;
    int known_x_zero;
    int padding;  // terms at the end of the depth that are 0 in both x and the weights
    int y_pitch, pitches[8];
    float parameters[64];
};

struct Quantizer {
    float boost, scale, reciprocal, zero;

    DEVICE Rounded<Level> operator()(float x) const { return quantize<Level>(x * boost, scale, reciprocal, zero); }
};

struct Levels {
    Input<Stored> x;
    int zero;
    Quantizer quantizer{};

    DEVICE Levels(Input<Stored> x, const Epilogue& e) : x(x), zero(e.x_zero ? e.x_zero[0] : e.known_x_zero) {
        if constexpr (QUANTIZES_INPUT) {
            const float boost = e.x_scale[0] < 0x1p-60f ? 0x1p64f : 1.0f;  // so that the scale has a reciprocal
            const float scale = e.x_scale[0] * boost;
            quantizer = {boost, scale, 1.0f / scale, static_cast<float>(zero)};
        }
    }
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
        Pack<Words<VECTOR * sizeof(Stored)>, N / VECTOR> words;
        UNROLL for (int i = 0; i < N / VECTOR; ++i) words[i] = loads[i].result();
        return bit_cast<Pack<Stored, N>>(words);
    }
};

// Takes a thread's sums through the chain, N at each of its PLACES.
template <int N, int PLACES> class Tail {
    const Epilogue& e;
    Words<N> early[EARLY ? PLACES : 1];

    template <class T> DEVICE Input<T> operand(int index) const {
        return {reinterpret_cast<const T*>(e.operands[index].data)};
    }

    // Left to itself, AMD's compiler unpacks them as they arrive, into four times the registers.
    DEVICE auto loaded_early(Place at) const {
        if constexpr (N < 4) {
            return early[at.ordinal];
        } else {
            auto words = bit_cast<Pack<int, N / 4>>(early[at.ordinal]);
            UNROLL for (int& word : words.items) word = opaque(word);
            return words;
        }
    }

    // The first is the sums.
    struct OperandsAt {
        const Tail& tail;
        Place at;
        Pack<int, N> sums;

        template <class T, int INDEX> DEVICE Pack<T, N> get() const {
            const Input<T> data = tail.template operand<T>(INDEX);
            if constexpr (INDEX == 0) return sums;
            else if constexpr (INDEX == EARLY) return bit_cast<Pack<T, N>>(tail.loaded_early(at));
            else if constexpr (PER_ELEMENT >> INDEX & 1) return data.template load<N>(at.index(tail.e.pitches[INDEX]));
            else if constexpr (PER_CHANNEL >> INDEX & 1) return data.template load<N>(at.channel);
            else return repeated<T, N>(data[0]);
        }
    };

    static DEVICE Pack<int, N> packed(const int* sums) {
        Pack<int, N> own;
        UNROLL for (int i = 0; i < N; ++i) own[i] = sums[i];
        return own;
    }

public:
    Reach reach;

    DEVICE explicit Tail(const Epilogue& e) : e(e) {}

    // The operand EARLY is a residual of bytes. Those take few registers, so they load while the products are made.
    template <class EachPlace> DEVICE void load_early(EachPlace each_place) {
        if (EARLY && !e.sums)
            each_place([&](int*, Place at, bool) {
                early[at.ordinal] = bit_cast<Words<N>>(operand<char>(EARLY).template load<N>(at.index(e.pitches[EARLY])));
            });
    }

    // `each_place(visit)` calls `visit(sums, place, is_real)`.
    template <class EachPlace> DEVICE void finish(EachPlace each_place) {
        if (e.sums) {
            each_place([&](int* sums, Place at, bool is_real) {
                if (is_real) e.sums.store(at.index(e.y_pitch), packed(sums));
            });
            return;
        }
        each_place([&](int* sums, Place at, bool is_real) INLINED {
            const auto y = compute<N>(OperandsAt{*this, at, packed(sums)}, e.parameters);
            if (!is_real) return;
            e.y.store(at.index(e.y_pitch), y);
            if constexpr (FINDS_RANGE) UNROLL for (int i = 0; i < N; ++i) reach.cover(y[i]);
        });
    }
};
