// Squeeze-and-excite after its mean: y = x * gate(W2 * activation(W1 * means + b1) + b2).
//
// A block scales some pixels of a slice of one image's channels. It works out the hidden layer and
// its own gates for itself: repeating that costs less than the two launches which would share it.
// Where it LOADS_EARLY, the first loads of all three parts are under way together.
#include "wave.h"
#include "generated.h"

struct Arguments {
    Input<Scaled> x, means;
    Input<Element> hidden_weights, gate_weights;  // both [hidden][channel]
    Input<Element> hidden_bias, gate_bias;
    Output<Scaled> y;
    int channels, hidden, pixels, x_pitch, y_pitch;
    int pixels_per_block;
    float hidden_parameters[2], gate_parameters[2];
    Divisor slice_vectors, slices, pixel_blocks;
};

constexpr int WAVES = THREADS / WAVE_SIZE, PARTS = THREADS / MAX_SLICE;

using Vector = Words<VECTOR * sizeof(Element)>;
using Floats = Words<VECTOR * sizeof(float)>;

struct Shared {
    union {
        Vector means[MAX_CHANNELS / VECTOR];
        Floats shares[PARTS][MAX_SLICE];
    };
    Floats gates[MAX_SLICE];
    float hidden[MAX_HIDDEN];
};

DEVICE Pack<float, VECTOR> widened(Vector words) { return convert<float>(bit_cast<Pack<Element, VECTOR>>(words)); }

// A wave takes HIDDEN_ROWS rows at a time, and each of its lanes HIDDEN_VECTORS of each.
class HiddenLayer {
    const Arguments& a;
    const int vectors, own_row;
    Vector weights[HIDDEN_VECTORS][HIDDEN_ROWS];

    static DEVICE int vector(int first, int j) { return first + j * WAVE_SIZE + lane_index(); }
    DEVICE void load(int row, int first) {
        UNROLL for (int j = 0; j < HIDDEN_VECTORS; ++j)
            UNROLL for (int i = 0; i < HIDDEN_ROWS; ++i) {
                const int index = lesser(row + i, a.hidden - 1) * a.channels + lesser(vector(first, j), vectors - 1) * VECTOR;
                weights[j][i] = bit_cast<Vector>(a.hidden_weights.load<VECTOR>(index));
            }
    }
    DEVICE void add_products(const Shared& shared, int first, float (&shares)[HIDDEN_ROWS]) const {
        UNROLL for (int j = 0; j < HIDDEN_VECTORS; ++j) {
            const auto means = widened(shared.means[lesser(vector(first, j), vectors - 1)]);
            UNROLL for (int i = 0; i < HIDDEN_ROWS; ++i) {
                const auto row = widened(weights[j][i]);
                float sum = shares[i];
                UNROLL for (int n = 0; n < VECTOR; ++n) sum += row[n] * means[n];
                shares[i] = vector(first, j) < vectors ? sum : shares[i];
                settle(shares[i]);
            }
        }
    }

public:
    DEVICE explicit HiddenLayer(const Arguments& a) : a(a), vectors(a.channels / VECTOR), own_row(wave_index() * HIDDEN_ROWS) {
        if constexpr (LOADS_EARLY) load(own_row, 0);
    }

    DEVICE void compute(Shared& shared, int image) {
        const bool has_bias = a.hidden_bias && thread_index() < a.hidden;
        const Element bias = has_bias ? a.hidden_bias[thread_index()] : Element{};
        ROLLED for (int v = thread_index(); v < vectors; v += THREADS)
            shared.means[v] = bit_cast<Vector>(convert<Element>(a.means.load<VECTOR>(image * a.channels + v * VECTOR)));
        if (thread_index() < a.hidden) shared.hidden[thread_index()] = convert<float>(bias);
        lds_barrier();

        ROLLED for (int row = own_row; row < a.hidden; row += WAVES * HIDDEN_ROWS) {
            float shares[HIDDEN_ROWS] = {}, sum = 0.0f;
            ROLLED for (int first = 0; first < vectors; first += HIDDEN_VECTORS * WAVE_SIZE) {
                if (!LOADS_EARLY || first > 0 || row > own_row) load(row, first);
                add_products(shared, first, shares);
            }
            UNROLL for (int i = 0; i < HIDDEN_ROWS; ++i) {
                const float total = across_lanes(shares[i], WAVE_SIZE - 1, [](float left, float right) { return left + right; });
                sum = lane_index() == i ? total : sum;
            }
            if (lane_index() < lesser<int>(HIDDEN_ROWS, a.hidden - row)) {
                float& own = shared.hidden[row + lane_index()];
                own = hidden_activation(own + sum, a.hidden_parameters[0], a.hidden_parameters[1]);
            }
        }
        lds_barrier();
    }
};

// PARTS threads share each vector of the slice's gates, and take GATE_ROWS rows at a time.
class GateLayer {
    const Arguments& a;
    const int part, vector, channel;
    Vector weights[GATE_ROWS];
    Element bias{};

    DEVICE void load(int first) {
        UNROLL for (int i = 0; i < GATE_ROWS; ++i)
            weights[i] = bit_cast<Vector>(a.gate_weights.load<VECTOR>(lesser(first + i * PARTS, a.hidden - 1) * a.channels + channel));
    }

public:
    DEVICE GateLayer(const Arguments& a, int first_channel, int part, int vector)
        : a(a), part(part), vector(vector), channel(lesser<int>(first_channel + vector * VECTOR, a.channels - VECTOR)) {
        if (a.gate_bias) bias = a.gate_bias[lesser(first_channel + thread_index(), a.channels - 1)];
        if (LOADS_EARLY && part < PARTS) load(part);
    }

    DEVICE void compute(Shared& shared) {
        if (part < PARTS) {
            Pack<float, VECTOR> share{};
            ROLLED for (int first = part; first < a.hidden; first += GATE_ROWS * PARTS) {
                if (!LOADS_EARLY || first > part) load(first);
                UNROLL for (int i = 0; i < GATE_ROWS; ++i) {
                    if (first + i * PARTS >= a.hidden) break;
                    const auto row = widened(weights[i]);
                    UNROLL for (int n = 0; n < VECTOR; ++n) share[n] += row[n] * shared.hidden[first + i * PARTS];
                }
            }
            shared.shares[part][vector] = bit_cast<Floats>(share);
        }
        lds_barrier();

        if (thread_index() < a.slice_vectors.value * VECTOR) {
            const auto own = [](Floats* slice) -> float& { return reinterpret_cast<float*>(slice)[thread_index()]; };
            float sum = convert<float>(bias);
            UNROLL for (int each = 0; each < PARTS; ++each) sum += own(shared.shares[each]);
            own(shared.gates) = gate_activation(sum, a.gate_parameters[0], a.gate_parameters[1]);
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

    constexpr int EARLY = LOADS_EARLY ? BATCH / 4 : 0;
    HiddenLayer hidden(a);
    GateLayer gate(a, first_channel, own_pixel, vector);
    load(start, 0, EARLY);
    hidden.compute(shared, image);
    if (LOADS_EARLY && start + EARLY * step < end) load(start, EARLY, BATCH);
    gate.compute(shared);

    if (own_pixel >= step || channel >= a.channels) return;
    const auto gates = bit_cast<Pack<float, VECTOR>>(Floats(shared.gates[vector]));
    ROLLED for (int first = start; first < end; first += BATCH * step) {
        if (!LOADS_EARLY || first > start) load(first, 0, BATCH);
        UNROLL for (int i = 0; i < BATCH; ++i) {
            if (LOADS_EARLY && first + i * step >= end) break;
            Pack<float, VECTOR> scaled = convert<float>(bit_cast<Pack<Scaled, VECTOR>>(inputs[i]));
            UNROLL for (int n = 0; n < VECTOR; ++n) scaled[n] *= gates[n];
            a.y.store_if(first + i * step < end, (first + i * step) * a.y_pitch + channel, scaled);
        }
    }
}
