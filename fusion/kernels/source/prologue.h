// What a convolution may do to its input on the way to the LDS: the generated `prepared(x * scale + shift)`, or
// a product with each image's gates.
#pragma once
#include "matrix.h"

struct alignas(8) Prologue {
    Input<float> scale, shift;
    Input<Element> gates;
    float parameters[2];
};

// For the chunk that a thread copies of each row. Its factors are loaded a step before they are used.
class Preparation {
    LoadOrZero<float, 4> scales[TERMS / 4], shifts[TERMS / 4];
    unsigned channel;

public:
    DEVICE void start(const Prologue& p, unsigned own_channel, unsigned end) {
        channel = own_channel;
        UNROLL for (int i = 0; i < TERMS / 4; ++i) {
            scales[i].start(p.scale, 0, channel + 4 * i, channel < end);
            shifts[i].start(p.shift, 0, channel + 4 * i, channel < end);
        }
    }
    DEVICE void advance(const Prologue& p, int channels, unsigned end) { start(p, channel + channels, end); }

    DEVICE Chunk operator()(const Prologue& p, Chunk chunk) const {
        auto x = convert<float>(bit_cast<Pack<Element, TERMS>>(chunk));
        UNROLL for (int i = 0; i < TERMS; ++i) {
            const auto factor = [&](const auto& loads) { return bit_cast<Pack<float, 4>>(loads[i / 4].result())[i % 4]; };
            x[i] = prepared(fmaf(x[i], factor(scales), factor(shifts)), p.parameters[0], p.parameters[1]);
        }
        return bit_cast<Chunk>(convert<Element>(x));
    }
};

// The same for gates, which differ among a thread's ROWS.
template <int ROWS> class Gating {
    LoadOrZero<Element, TERMS> gates[ROWS];
    unsigned channel;

    static DEVICE float product(float x, float gate) { return x * gate; }
    static DEVICE Pack<f16, 2> product(Pack<f16, 2> x, Pack<f16, 2> gate) { return pair_products(x, gate); }

public:
    int starts[ROWS];  // of their images' gates

    DEVICE void start(const Prologue& p, unsigned own_channel, unsigned end) {
        channel = own_channel;
        UNROLL for (int i = 0; i < ROWS; ++i) gates[i].start(p.gates, starts[i], channel, channel < end);
    }
    DEVICE void advance(const Prologue& p, int channels, unsigned end) { start(p, channel + channels, end); }

    DEVICE Chunk operator()(Chunk chunk, int i) const {
        using Parts = Pack<Either<SAME<Element, f16>, Pack<f16, 2>, float>, 4>;
        auto x = bit_cast<Parts>(chunk);
        UNROLL for (int n = 0; n < 4; ++n) x[n] = product(x[n], bit_cast<Parts>(gates[i].result())[n]);
        return bit_cast<Chunk>(x);
    }
};
