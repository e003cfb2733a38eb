// Squeeze-and-excite after its mean: y = x * gate(W2 * activation(W1 * means + b1) + b2).
//
// A block scales some pixels of a slice of one image's channels. It works out the hidden layer and
// its own gates for itself: repeating that costs less than the two launches which would share it.
#include "kernel.h"
#include "generated.h"

struct Arguments {
    Input<Scaled> x, means;
    Input<Element> hidden_weights, gate_weights;  // both [hidden][channel]
    Input<Element> hidden_bias, gate_bias;
    Output<Scaled> y;
    int channels, hidden, pixels, x_pitch, y_pitch;
    int pixels_per_block;
    float hidden_parameters[2], gate_parameters[2];
    Divisor row_threads;  // that share one dot product of the hidden layer
    Divisor slice_vectors, slices, pixel_blocks;
};

constexpr int LOADS = 8;  // that a thread has in flight
constexpr int PARTS = THREADS / MAX_SLICE;

using Vector = Words<VECTOR * sizeof(Element)>;

struct Shared {
    Vector means[MAX_CHANNELS / VECTOR];
    float shares[THREADS], hidden[MAX_HIDDEN];
    Pack<float, VECTOR> gates[MAX_SLICE / VECTOR];
};

DEVICE void compute_hidden(const Arguments& a, Shared& shared, int image) {
    const int vectors = a.channels / VECTOR, team = a.row_threads.value;
    const bool has_bias = a.hidden_bias && thread_index() < a.hidden;
    const float bias = has_bias ? convert<float>(a.hidden_bias[thread_index()]) : 0.0f;
    for (int v = thread_index(); v < vectors; v += THREADS)
        shared.means[v] = bit_cast<Vector>(convert<Element>(a.means.load<VECTOR>(image * a.channels + v * VECTOR)));
    barrier();

    const auto [row, member] = divide(thread_index(), a.row_threads);
    const int row_start = row * a.channels;
    float share = 0.0f;
    ROLLED for (int first = member; row < a.hidden && first < vectors; first += LOADS * team) {
        Pack<Element, VECTOR> weights[LOADS];
        const auto vector = [&](int i) { return lesser(first + i * team, vectors - 1); };
        UNROLL for (int i = 0; i < LOADS; ++i)
            weights[i] = a.hidden_weights.load<VECTOR>(row_start + vector(i) * VECTOR);
        UNROLL for (int i = 0; i < LOADS; ++i) {
            const auto means = bit_cast<Pack<Element, VECTOR>>(shared.means[vector(i)]);
            float sum = 0.0f;
            UNROLL for (int n = 0; n < VECTOR; ++n) sum += convert<float>(weights[i][n]) * convert<float>(means[n]);
            share += first + i * team < vectors ? sum : 0.0f;
            settle(share);
        }
    }
    shared.shares[thread_index()] = share;
    barrier();

    if (thread_index() < a.hidden) {
        float sum = bias;
        for (int i = 0; i < team; ++i) sum += shared.shares[thread_index() * team + i];
        shared.hidden[thread_index()] = hidden_activation(sum, a.hidden_parameters[0], a.hidden_parameters[1]);
    }
    barrier();
}

DEVICE void compute_gates(const Arguments& a, Shared& shared, int first_channel) {
    const int own = thread_index() % MAX_SLICE, part = thread_index() / MAX_SLICE;
    const int channel = lesser(first_channel + own, a.channels - 1);
    float share = a.gate_bias && part == 0 ? convert<float>(a.gate_bias[channel]) : 0.0f;
    ROLLED for (int first = part; first < a.hidden; first += 3 * LOADS * PARTS) {
        Element weights[3 * LOADS];
        UNROLL for (int i = 0; i < 3 * LOADS; ++i) {
            const int row = first + i * PARTS;
            weights[i] = load_or_zero<1>(a.gate_weights, row * a.channels + channel, row < a.hidden)[0];
        }
        UNROLL for (int i = 0; i < 3 * LOADS; ++i)
            if (first + i * PARTS < a.hidden) share += convert<float>(weights[i]) * shared.hidden[first + i * PARTS];
    }
    shared.shares[thread_index()] = share;
    barrier();

    if (part == 0) {
        UNROLL for (int other = 1; other < PARTS; ++other) share += shared.shares[other * MAX_SLICE + own];
        shared.gates[own / VECTOR][own % VECTOR] = gate_activation(share, a.gate_parameters[0], a.gate_parameters[1]);
    }
    barrier();
}

KERNEL excite(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const auto [rest, slice] = divide(block_index(), a.slices);
    const auto [image, pixel_block] = divide(rest, a.pixel_blocks);
    const int first_channel = slice * a.slice_vectors.value * VECTOR;
    compute_hidden(a, shared, image);
    compute_gates(a, shared, first_channel);

    // A thread keeps to one vector of channels, so its gates stay in registers.
    const auto [own_pixel, vector] = divide(thread_index(), a.slice_vectors);
    const int channel = first_channel + vector * VECTOR, step = divide(THREADS, a.slice_vectors).quotient;
    if (own_pixel >= step || channel >= a.channels) return;
    const Pack<float, VECTOR> gates = shared.gates[vector];
    const int end = image * a.pixels + lesser((pixel_block + 1) * a.pixels_per_block, a.pixels);
    const int start = image * a.pixels + pixel_block * a.pixels_per_block + own_pixel;
    ROLLED for (int first = start; first < end; first += LOADS / 2 * step) {
        Pack<Scaled, VECTOR> inputs[LOADS / 2];
        UNROLL for (int i = 0; i < LOADS / 2; ++i)
            inputs[i] = a.x.load<VECTOR>(lesser(first + i * step, end - 1) * a.x_pitch + channel);
        UNROLL for (int i = 0; i < LOADS / 2; ++i) {
            Pack<float, VECTOR> scaled = convert<float>(inputs[i]);
            UNROLL for (int n = 0; n < VECTOR; ++n) scaled[n] *= gates[n];
            if (first + i * step < end) a.y.store((first + i * step) * a.y_pitch + channel, scaled);
        }
    }
}
