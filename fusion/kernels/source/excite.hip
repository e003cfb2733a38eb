// Squeeze-and-excite after its mean: y = x * gate(W2 * activation(W1 * means + b1) + b2).
//
// A block scales some pixels of a slice of one image's channels. It works out the hidden layer and
// its own gates for itself: repeating that costs less than the two launches which would share it.
// Where it LOADS_EARLY, the first loads of all three parts are under way together.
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

// A team of threads shares each row of the hidden layer.
class HiddenLayer {
    const Arguments& a;
    const int vectors, team;
    const Division own;  // the row, and the thread's rank in its team
    Vector weights[LOADS];

    DEVICE int vector(int first, int i) const { return lesser(first + i * team, vectors - 1); }
    DEVICE void load(int first) {
        const int start = lesser(own.quotient, a.hidden - 1) * a.channels;
        UNROLL for (int i = 0; i < LOADS; ++i)
            weights[i] = bit_cast<Vector>(a.hidden_weights.load<VECTOR>(start + vector(first, i) * VECTOR));
    }

public:
    DEVICE explicit HiddenLayer(const Arguments& a)
        : a(a), vectors(a.channels / VECTOR), team(a.row_threads.value), own(divide(thread_index(), a.row_threads)) {
        if constexpr (LOADS_EARLY) load(own.remainder);
    }

    DEVICE void compute(Shared& shared, int image) {
        const bool has_bias = a.hidden_bias && thread_index() < a.hidden;
        const float bias = has_bias ? convert<float>(a.hidden_bias[thread_index()]) : 0.0f;
        for (int v = thread_index(); v < vectors; v += THREADS)
            shared.means[v] = bit_cast<Vector>(convert<Element>(a.means.load<VECTOR>(image * a.channels + v * VECTOR)));
        lds_barrier();

        float share = 0.0f;
        ROLLED for (int first = own.remainder; own.quotient < a.hidden && first < vectors; first += LOADS * team) {
            if (!LOADS_EARLY || first > own.remainder) load(first);
            UNROLL for (int i = 0; i < LOADS; ++i) {
                const auto means = bit_cast<Pack<Element, VECTOR>>(shared.means[vector(first, i)]);
                const auto row = bit_cast<Pack<Element, VECTOR>>(weights[i]);
                float sum = 0.0f;
                UNROLL for (int n = 0; n < VECTOR; ++n) sum += convert<float>(row[n]) * convert<float>(means[n]);
                share += first + i * team < vectors ? sum : 0.0f;
                settle(share);
            }
        }
        shared.shares[thread_index()] = share;
        lds_barrier();

        if (thread_index() < a.hidden) {
            float sum = bias;
            for (int i = 0; i < team; ++i) sum += shared.shares[thread_index() * team + i];
            shared.hidden[thread_index()] = hidden_activation(sum, a.hidden_parameters[0], a.hidden_parameters[1]);
        }
        lds_barrier();
    }
};

// PARTS threads share each gate of the block's slice.
class GateLayer {
    static constexpr int ROWS = (LOADS_EARLY ? 3 : 2) * LOADS;
    using Bits = Either<sizeof(Element) == 2, unsigned short, unsigned>;
    const Arguments& a;
    const int own = thread_index() % MAX_SLICE, part = thread_index() / MAX_SLICE, channel;
    unsigned weights[ROWS];  // a register each, since to pack them would be to wait for them
    Element bias{};

    DEVICE void load(int first) {
        UNROLL for (int i = 0; i < ROWS; ++i) {
            const int row = first + i * PARTS;
            weights[i] = bit_cast<Bits>(a.gate_weights[lesser(row, a.hidden - 1) * a.channels + channel]);
        }
    }

public:
    DEVICE GateLayer(const Arguments& a, int first_channel) : a(a), channel(lesser(first_channel + own, a.channels - 1)) {
        if (a.gate_bias && part == 0) bias = a.gate_bias[channel];
        if constexpr (LOADS_EARLY) load(part);
    }

    DEVICE void compute(Shared& shared) {
        float share = convert<float>(bias);
        ROLLED for (int first = part; first < a.hidden; first += ROWS * PARTS) {
            if (!LOADS_EARLY || first > part) load(first);
            UNROLL for (int i = 0; i < ROWS; ++i)
                if (first + i * PARTS < a.hidden)
                    share += convert<float>(bit_cast<Element>(Bits(weights[i]))) * shared.hidden[first + i * PARTS];
        }
        shared.shares[thread_index()] = share;
        lds_barrier();

        if (part == 0) {
            UNROLL for (int other = 1; other < PARTS; ++other) share += shared.shares[other * MAX_SLICE + own];
            shared.gates[own / VECTOR][own % VECTOR] = gate_activation(share, a.gate_parameters[0], a.gate_parameters[1]);
        }
        lds_barrier();
    }
};

KERNEL excite(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const auto [rest, slice] = divide(block_index(), a.slices);
    const auto [image, pixel_block] = divide(rest, a.pixel_blocks);
    const int first_channel = slice * a.slice_vectors.value * VECTOR;
    // A thread keeps to one vector of channels, so its gates stay in registers.
    const auto [own_pixel, vector] = divide(thread_index(), a.slice_vectors);
    const int channel = first_channel + vector * VECTOR, step = divide(THREADS, a.slice_vectors).quotient;
    const int end = image * a.pixels + lesser((pixel_block + 1) * a.pixels_per_block, a.pixels);
    const int start = image * a.pixels + pixel_block * a.pixels_per_block + own_pixel;
    Words<VECTOR * sizeof(Scaled)> inputs[BATCH];
    const int real_channel = lesser(channel, a.channels - VECTOR);
    const auto load = [&](int first, int from, int to) {
        UNROLL for (int i = from; i < to; ++i)
            inputs[i] = bit_cast<Words<sizeof inputs[i]>>(a.x.load<VECTOR>(lesser(first + i * step, end - 1) * a.x_pitch + real_channel));
    };

    constexpr int EARLY = LOADS_EARLY ? BATCH / 2 : 0;
    HiddenLayer hidden(a);
    GateLayer gate(a, first_channel);
    load(start, 0, EARLY);
    hidden.compute(shared, image);
    if constexpr (LOADS_EARLY) load(start, EARLY, BATCH);
    gate.compute(shared);

    if (own_pixel >= step || channel >= a.channels) return;
    const Pack<float, VECTOR> gates = shared.gates[vector];
    ROLLED for (int first = start; first < end; first += BATCH * step) {
        if (!LOADS_EARLY || first > start) load(first, 0, BATCH);
        UNROLL for (int i = 0; i < BATCH; ++i) {
            Pack<float, VECTOR> scaled = convert<float>(bit_cast<Pack<Scaled, VECTOR>>(inputs[i]));
            UNROLL for (int n = 0; n < VECTOR; ++n) scaled[n] *= gates[n];
            a.y.store_if(first + i * step < end, (first + i * step) * a.y_pitch + channel, scaled);
        }
    }
}
