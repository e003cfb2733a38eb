// The operands of separable.h, on their way to the LDS.
#pragma once
#include "block_gemm.h"
#include "means.h"

struct Arguments {
    Epilogue expansion, depthwise, projection;
    Input<Stored> x;
    Input<Element> expansion_weights, depthwise_weights, projection_weights;  // the third is [tap][channel]
    Output<Sum> partial_sums;
    Output<int> arrivals;
    Means means;
    int inputs, channels, filters;  // before, at and after the depthwise layer
    int height, width, output_height, output_width, pad_top, pad_left, x_pitch;
    int tile_lines, tile_width, halo_lines, expanded_lines, patches;
    int splits, slabs_per_block, last_block;
    // A part is some slabs, or if it PROJECTS, some filters. Then the blocks along the grid's y share the slabs.
    Divisor parts, tiles_across, tiles_down, halo_width, expanded_width, patch_columns;
    Divisor mixed_width;  // of a tile, in whole patches
};

constexpr int SLAB_CHUNKS = SLAB / TERMS, TAPS = KERNEL_HEIGHT * KERNEL_WIDTH, PANEL_DEPTH = TILE_CHUNKS * TERMS;
constexpr int CELL_CHUNKS = SLAB / RUN, LANES = SLAB / VECTOR, PATCHES_AT_ONCE = THREADS / LANES;

using Panel = TileStage<EXPANDS ? TILE_PIXELS : 1, EXPANDS ? SLAB : 1, TILE_CHUNKS>;  // of the expansion's depth
using Expanded = TileSums<TILE_PIXELS, SLAB, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, 1, LayerProducts>;
using Projected =
    TileSums<MIXED_PIXELS, PROJECTED_FILTERS, SLAB_CHUNKS, MIXED_WAVES, THREADS / WAVE_SIZE / MIXED_WAVES, 1, LayerProducts>;

// The operands of the projection.
struct Mixed {
    static constexpr bool HAS_FILTERS = true;
    static constexpr int PLANE = staggered(MIXED_PIXELS, SLAB_CHUNKS);
    Chunk results[PROJECTS ? SLAB_CHUNKS * PLANE : 1], weights[PROJECTS ? SLAB_CHUNKS * PROJECTED_FILTERS : 1];

    DEVICE Planes<PLANE> pixels(int first) { return {results + first}; }
    DEVICE Swizzled<SLAB_CHUNKS> filters(int first = 0) { return {weights + first * SLAB_CHUNKS}; }
};

struct Halo {
    Chunk* chunks;
    DEVICE Chunk& at(int first, int cell, int chunk) const { return (chunks + (cell * CELL_PITCH + chunk))[first * CELL_PITCH]; }
};

struct Shared {
    Panel panels[STAGES];
    Mixed mixed;
    Chunk halo[CELLS * CELL_PITCH];
    Pack<float, VECTOR> taps[TAPS][LANES];
    Pack<Sum, VECTOR> depthwise_bias[LANES], expansion_bias[LANES];
    MeanShares<FINDS_MEANS ? PATCHES_AT_ONCE : 1, SLAB> means;
};

struct Job {
    int image, tile, part, channel, end_channel;
    int top, left, lines, columns;  // of the results
    int halo_top, halo_left;        // in x

    DEVICE explicit Job(const Arguments& a) {
        const auto [rest, own_part] = divide(block_in_order(a.last_block), a.parts);
        const auto [band, across] = divide(rest, a.tiles_across);
        const auto [own_image, down] = divide(band, a.tiles_down);
        image = own_image, part = own_part, tile = down * a.tiles_across.value + across;
        channel = (PROJECTS ? blockIdx.y : part) * a.slabs_per_block * SLAB;
        end_channel = lesser(channel + a.slabs_per_block * SLAB, a.channels);
        top = down * a.tile_lines, left = across * a.tile_width;
        lines = lesser(a.tile_lines, a.output_height - top), columns = lesser(a.tile_width, a.output_width - left);
        halo_top = top * STRIDE_Y - a.pad_top, halo_left = left * STRIDE_X - a.pad_left;
    }

    DEVICE int result(const Arguments& a, int y, int x) const {
        return (image * a.output_height + top + y) * a.output_width + left + x;
    }
    // The expanded pixels are a rectangle wholly in the image, which covers what the halo has of it.
    struct Position { int y, x; };
    DEVICE Position expanded(const Arguments& a, int pixel) const {
        const auto [y, x] = divide(pixel, a.expanded_width);
        return {greater(lesser(halo_top, a.height - a.expanded_lines), 0) + y,
                greater(lesser(halo_left, a.width - a.expanded_width.value), 0) + x};
    }
    DEVICE int start_of(const Arguments& a, Position at) const { return ((image * a.height + at.y) * a.width + at.x) * a.x_pitch; }
};

// VECTOR channels of a bias that may be absent.
class BiasLoad {
    LoadOrZero<Bias, VECTOR> load;

public:
    DEVICE void start(const Arguments& a, Input<Bias> bias, int channel) {
        const Input<Bias> stand_in = {reinterpret_cast<const Bias*>(a.depthwise_weights.data)};
        load.start(bias ? bias : stand_in, 0, channel, bias && channel < a.channels);
    }
    DEVICE auto result() const { return convert<Sum>(bit_cast<Pack<Bias, VECTOR>>(load.result())); }
};

// A slab's depthwise weights, which lie in the LDS as floats, and its bias.
class TapLoader {
    static constexpr int OWN = (TAPS + PATCHES_AT_ONCE - 1) / PATCHES_AT_ONCE;
    LoadOrZero<Element, VECTOR> taps[OWN];
    TapCentring<VECTOR> centred;
    BiasLoad bias;

    static DEVICE int tap(int i) { return i * PATCHES_AT_ONCE + thread_index() / LANES; }

public:
    DEVICE void start(const Arguments& a, int first_channel) {
        const int channel = first_channel + thread_index() % LANES * VECTOR;
        UNROLL for (int i = 0; i < OWN; ++i)
            taps[i].start(a.depthwise_weights, 0, tap(i) * a.channels + channel, (tap(i) < TAPS) & (channel < a.channels));
        centred.start(a.depthwise, channel, channel < a.channels);
        bias.start(a, a.depthwise.bias, channel);
    }
    DEVICE void finish(Shared& shared) const {
        const int lane = thread_index() % LANES;
        UNROLL for (int i = 0; i < OWN; ++i)
            if (tap(i) < TAPS) shared.taps[tap(i)][lane] = centred(taps[i].result());
        if (thread_index() < LANES) shared.depthwise_bias[lane] = bias.result();
    }
};

// These two fill the halo and the taps. `start` begins a slab's loads, and needs a barrier after the last `fill`.

// Its pixels stay in the LDS for all slabs. The padding is cleared once, and no slab writes there.
class Expander {
    using PixelLoader = TileLoader<TILE_PIXELS, TILE_CHUNKS, INPUT_VECTOR, InputCopy<INPUT_VECTOR, false, true>>;
    using FilterLoader = TileLoader<SLAB, TILE_CHUNKS, INPUT_VECTOR>;
    const Arguments& a;
    const Job& job;
    FilterLoader filters[STAGES];
    BiasLoad bias;
    TapLoader taps;

public:
    DEVICE Expander(const Arguments& a, const Job& job, Shared& shared) : a(a), job(job) {
        PixelLoader pixels[STAGES];
        const LayerInput x = input_of(a.x, a.expansion);
        UNROLL for (int i = 0; i < PixelLoader::OWN_ROWS; ++i) {
            const int pixel = real_row(PixelLoader::row(i), a.expanded_lines * a.expanded_width.value);
            load_row(pixels, i, x, job.start_of(a, job.expanded(a, pixel)), [&](int n) { return shared.panels[n].pixels(); });
        }
        start(shared, job.channel);
        clear_padding(shared);
        UNROLL for (int n = 0; n < STAGES; ++n) pixels[n].finish(shared.panels[n].pixels());
    }

    DEVICE void start(Shared& shared, int first_channel) {
        UNROLL for (int i = 0; i < FilterLoader::OWN_ROWS; ++i) {
            const int filter = real_row(first_channel + dealt_filter(FilterLoader::row(i)), a.channels);
            load_row(filters, i, a.expansion_weights, filter * a.inputs, [&](int n) { return shared.panels[n].filters(); });
        }
        bias.start(a, a.expansion.bias, first_channel + thread_index() % LANES * VECTOR);
        taps.start(a, first_channel);
    }

    DEVICE void fill(Shared& shared, int first_channel) {
        await_copies_except<0>();
        UNROLL for (int n = 0; n < STAGES; ++n) filters[n].finish(shared.panels[n].filters());
        if (thread_index() < LANES) shared.expansion_bias[thread_index()] = bias.result();
        lds_barrier();
        taps.finish(shared);
        Expanded tile;
        tile.seed<RUN>(0, [&](int filter) { return reinterpret_cast<Pack<Sum, RUN>*>(shared.expansion_bias)[filter / RUN]; });
        UNROLL for (int n = 0; n < STAGES; ++n) tile.multiply(shared.panels[n]);
        const auto channel_of = [&](int filter) { return lesser(first_channel + filter, a.channels - RUN); };
        subtract_zeros<RUN>(a.expansion, tile, STAGES * PANEL_DEPTH, channel_of);
        tile.each_vector<RUN, 1>(0, 0, [&](Sum* sums, int pixel, int filter, Slot) INLINED {
            const auto [y, x] = job.expanded(a, pixel);
            const int down = y - job.halo_top, across = x - job.halo_left;
            Pack<Cell, RUN> run;
            Finisher<ExpansionEnding, RUN>(a.expansion, channel_of(filter)).apply([&](auto finished) INLINED {
                run = as_cells(finished(sums), zero_of(a.depthwise));
            });
            if ((y < a.height) & inside(down, a.halo_lines) & inside(across, a.halo_width.value))
                Halo{shared.halo}.at(0, down * a.halo_width.value + across, filter / RUN) = bit_cast<Chunk>(run);
        });
    }

private:
    template <class Loader, class Source, class Tile>
    DEVICE void load_row(Loader (&loaders)[STAGES], int i, Source source, int start, Tile tile) const {
        UNROLL for (int n = 0; n < STAGES; ++n)
            UNROLL for (int piece = 0; piece < Loader::PIECES; ++piece) {
                const int depth = n * PANEL_DEPTH + Loader::depth(piece);
                loaders[n].start(tile(n), i, piece, source, start, depth, n + 1 < STAGES || depth < a.inputs);
            }
    }
    DEVICE void clear_padding(Shared& shared) const {
        ROLLED for (int cell = thread_index(); cell < a.halo_lines * a.halo_width.value; cell += THREADS) {
            const auto [y, x] = divide(cell, a.halo_width);
            if (inside(job.halo_top + y, a.height) & inside(job.halo_left + x, a.width)) continue;
            UNROLL for (int chunk = 0; chunk < CELL_CHUNKS; ++chunk) Halo{shared.halo}.at(0, cell, chunk) = Chunk{};
        }
    }
};

// The halo is in use while the next slab loads, so on any chip that waits in the registers.
class Copier {
    struct Copy : LoadOrZero<Stored, RUN> {
        DEVICE void start(void*, Input<Stored> x, int first, int offset, bool is_present) {
            LoadOrZero::start(x, first, offset, is_present);
        }
        DEVICE auto arrived(const void*) const { return bit_cast<Pack<Stored, RUN>>(result()); }
    };
    using Loader = TileLoader<CELLS, CELL_CHUNKS, TERMS, Copy, Halo>;
    const Arguments& a;
    int starts[Loader::OWN_ROWS];  // negative in the padding
    Loader copies;
    TapLoader taps;

public:
    DEVICE Copier(const Arguments& a, const Job& job, Shared& shared) : a(a) {
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i) {
            const auto [down, across] = divide(Loader::row(i), a.halo_width);
            const int y = job.halo_top + down, x = job.halo_left + across;
            starts[i] = (down < a.halo_lines) & inside(y, a.height) & inside(x, a.width) ? job.start_of(a, {y, x}) : -1;
        }
        start(shared, job.channel);
    }

    DEVICE void start(Shared& shared, int first_channel) {
        const int channel = first_channel + Loader::depth(0) / (TERMS / RUN);
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i)
            copies.start({shared.halo}, i, 0, a.x, 0, starts[i] + channel, (starts[i] >= 0) & (channel < a.channels));
        taps.start(a, first_channel);
    }

    DEVICE void fill(Shared& shared, int) const {
        lds_barrier();
        copies.finish({shared.halo}, [&](const auto& stored, int i) {
            return bit_cast<Chunk>(as_cells(stored, starts[i] < 0 ? 0 : zero_of(a.depthwise)));
        });
        taps.finish(shared);
    }
};
