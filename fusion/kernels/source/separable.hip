// A depthwise convolution with the 1x1 layer before it, the one after it, or both. What lies between them stays in the
// LDS. A block has a tile of one image, and takes the channels a slab at a time:
//
//     x --expand--> halo --depthwise--> mixed --project--> sums
//
// Unless it EXPANDS, the halo is a copy of x. Unless it PROJECTS, the depthwise layer stores its results, and may
// find the mean of each plane. Neighbouring tiles each expand the rim that they share.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "block_gemm.h"
#include "means.h"
#include "patch.h"

struct Arguments {
    Epilogue expansion, depthwise, projection;
    Input<Element> x, expansion_weights, depthwise_weights, projection_weights;  // the third is [tap][channel]
    Output<float> partial_sums;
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

constexpr int SLAB_CHUNKS = SLAB / TERMS, TAPS = KERNEL_HEIGHT * KERNEL_WIDTH, STEP_DEPTH = TILE_CHUNKS * TERMS;
constexpr int LANES = SLAB / VECTOR, PATCHES_AT_ONCE = THREADS / LANES;

using Vector = Words<VECTOR * sizeof(Element)>;
using Stage = TileStage<EXPANDS ? TILE_PIXELS : 1, EXPANDS ? SLAB : 1, TILE_CHUNKS>;
using Expanded = TileSums<TILE_PIXELS, SLAB, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, 1>;
using Projected = TileSums<MIXED_PIXELS, PROJECTED_FILTERS, SLAB_CHUNKS, MIXED_WAVES, THREADS / WAVE_SIZE / MIXED_WAVES, 1>;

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
    Stage stages[STAGES];
    Mixed mixed;
    Chunk halo[CELLS * CELL_PITCH];
    Pack<float, VECTOR> taps[TAPS + 1][LANES];  // and the bias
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

// The operands of the expansion, for one slab after another.
class ExpansionRows {
    using PixelLoader = TileLoader<TILE_PIXELS, TILE_CHUNKS, TERMS>;
    using FilterLoader = TileLoader<SLAB, TILE_CHUNKS, TERMS>;
    const Arguments& a;
    int pixel_starts[PixelLoader::OWN_ROWS], filter_starts[FilterLoader::OWN_ROWS], depth;

public:
    struct Copies {
        PixelLoader pixels;
        FilterLoader filters;

        DEVICE void finish(Stage& stage) const {
            pixels.finish(stage.pixels());
            filters.finish(stage.filters());
        }
    };

    DEVICE ExpansionRows(const Arguments& a, const Job& job) : a(a) {
        const int pixels = a.expanded_lines * a.expanded_width.value;
        UNROLL for (int i = 0; i < PixelLoader::OWN_ROWS; ++i)
            pixel_starts[i] = job.start_of(a, job.expanded(a, real_row(PixelLoader::row(i), pixels)));
    }
    DEVICE void turn_to(int channel) {
        depth = PixelLoader::depth(0);
        UNROLL for (int i = 0; i < FilterLoader::OWN_ROWS; ++i)
            filter_starts[i] = real_row(channel + dealt_filter(FilterLoader::row(i)), a.channels) * a.inputs;
    }
    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        UNROLL for (int i = 0; i < PixelLoader::OWN_ROWS; ++i)
            copies.pixels.start(stage.pixels(), i, 0, a.x, pixel_starts[i], depth, depth < a.inputs);
        UNROLL for (int i = 0; i < FilterLoader::OWN_ROWS; ++i)
            copies.filters.start(stage.filters(), i, 0, a.expansion_weights, filter_starts[i], depth, depth < a.inputs);
        depth += STEP_DEPTH;
        return copies;
    }
};

// Fills the halo with each slab's expansion. The padding is cleared once, and no slab writes there.
class Expander {
    const Arguments& a;
    const Job& job;
    ExpansionRows rows;

public:
    DEVICE Expander(const Arguments& a, const Job& job) : a(a), job(job), rows(a, job) {}

    template <class Meanwhile> DEVICE void fill(Shared& shared, int first_channel, Meanwhile meanwhile) {
        const Epilogue& e = a.expansion;
        Expanded tile;
        const auto real = [&](int channel) { return lesser(channel, a.channels - RUN); };
        rows.turn_to(first_channel);
        multiply_all<IS_ONE_STEP>(shared.stages, (a.inputs + STEP_DEPTH - 1) / STEP_DEPTH, rows, tile, [&]() INLINED {
            tile.seed<RUN>(first_channel, [&](int channel) { return bias_of<RUN>(e, a.expansion_weights, real(channel)); });
            if (first_channel == job.channel) clear_padding(shared);
        });
        meanwhile();
        tile.each_vector<RUN, 1>(0, 0, [&](float* sums, int pixel, int filter, Slot) INLINED {
            const auto [y, x] = job.expanded(a, pixel);
            const int down = y - job.halo_top, across = x - job.halo_left;
            const auto run = convert<Element>(Finisher<ExpansionEnding, RUN>(e, real(first_channel + filter))(sums));
            if ((y < a.height) & inside(down, a.halo_lines) & inside(across, a.halo_width.value))
                Halo{shared.halo}.at(0, down * a.halo_width.value + across, filter / RUN) = bit_cast<Chunk>(run);
        });
    }

private:
    DEVICE void clear_padding(Shared& shared) const {
        ROLLED for (int cell = thread_index(); cell < a.halo_lines * a.halo_width.value; cell += THREADS) {
            const auto [y, x] = divide(cell, a.halo_width);
            if (inside(job.halo_top + y, a.height) & inside(job.halo_left + x, a.width)) continue;
            UNROLL for (int chunk = 0; chunk < SLAB_CHUNKS; ++chunk) Halo{shared.halo}.at(0, cell, chunk) = Chunk{};
        }
    }
};

// Fills the halo with each slab of x.
class Copier {
    using Loader = TileLoader<CELLS, SLAB_CHUNKS, TERMS, TileCopy<Element, TERMS, false>, Halo>;
    const Arguments& a;
    const Job& job;
    int starts[Loader::OWN_ROWS];  // negative in the padding

public:
    DEVICE Copier(const Arguments& a, const Job& job) : a(a), job(job) {
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i) {
            const auto [down, across] = divide(Loader::row(i), a.halo_width);
            const int y = job.halo_top + down, x = job.halo_left + across;
            starts[i] = (down < a.halo_lines) & inside(y, a.height) & inside(x, a.width) ? job.start_of(a, {y, x}) : -1;
        }
    }

    template <class Meanwhile> DEVICE void fill(Shared& shared, int first_channel, Meanwhile meanwhile) {
        const int channel = first_channel + Loader::depth(0);
        if (first_channel > job.channel) lds_barrier();
        Loader copies;
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i)
            copies.start({shared.halo}, i, 0, a.x, 0, starts[i] + channel, (starts[i] >= 0) & (channel < a.channels));
        commit_copies();
        meanwhile();
        await_copies_except<0>();
        copies.finish({shared.halo});
    }
};

// A slab's depthwise weights and bias, on their way to the LDS as floats.
class TapLoader {
    static constexpr int OWN = TAPS / PATCHES_AT_ONCE + 1;
    LoadOrZero<Element, VECTOR> taps[OWN], bias;

    static DEVICE int tap(int i) { return i * PATCHES_AT_ONCE + thread_index() / LANES; }

public:
    DEVICE TapLoader(const Arguments& a, int first_channel) {
        const int channel = first_channel + thread_index() % LANES * VECTOR;
        UNROLL for (int i = 0; i < OWN; ++i)
            taps[i].start(a.depthwise_weights, 0, tap(i) * a.channels + channel, (tap(i) < TAPS) & (channel < a.channels));
        const Input<Element> source = a.depthwise.bias ? a.depthwise.bias : a.depthwise_weights;
        bias.start(source, 0, channel, a.depthwise.bias && channel < a.channels);
    }
    DEVICE void finish(Shared& shared) const {
        UNROLL for (int i = 0; i < OWN; ++i) {
            const auto words = tap(i) < TAPS ? taps[i].result() : bias.result();
            if (tap(i) <= TAPS)
                shared.taps[tap(i)][thread_index() % LANES] = convert<float>(bit_cast<Pack<Element, VECTOR>>(words));
        }
    }
};

// Calls `visit(results, y, x, r, c)` on each pixel of the thread's patches, by their places in the tile and its own in them.
template <class Visit> DEVICE void convolve(const Arguments& a, Shared& shared, int channel, Visit visit) {
    const Finisher<DepthwiseEnding, VECTOR> finished(a.depthwise, channel);
    constexpr int PITCH = CELL_PITCH * TERMS / VECTOR;
    const int lane = thread_index() % LANES;
    ROLLED for (int index = thread_index() / LANES; index < a.patches; index += PATCHES_AT_ONCE) {
        const auto [down, across] = divide(index, a.patch_columns);
        const int y = down * ROWS, x = across * COLUMNS;
        const Vector* corner =
            reinterpret_cast<const Vector*>(shared.halo) + (y * STRIDE_Y * a.halo_width.value + x * STRIDE_X) * PITCH + lane;
        const auto bias = shared.taps[TAPS][lane];
        PatchSums patch;
        UNROLL for (int i = 0; i < ROWS * COLUMNS * VECTOR; ++i)
            patch.sums[i / VECTOR / COLUMNS][i / VECTOR % COLUMNS][i % VECTOR] = bias[i % VECTOR];
        patch.add_window(
            [&](int line, int column) {
                const Vector words = (corner + line * a.halo_width.value * PITCH)[column * PITCH];
                return convert<float>(bit_cast<Pack<Element, VECTOR>>(words));
            },
            [&](int tap, int) { return shared.taps[tap][lane]; });
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int c = 0; c < COLUMNS; ++c)
                visit(finished(patch.sums[r][c]), y, x, r, c);
    }
}

// Calls `visit(sums, place, is_real)` on each OUTPUT_VECTOR sums of the projection.
template <class Visit> DEVICE void each_place(const Arguments& a, const Job& job, Projected& tile, Visit visit) {
    tile.each_vector<OUTPUT_VECTOR, 1>(0, job.part * PROJECTED_FILTERS, [&](float* sums, int pixel, int filter, Slot) INLINED {
        const auto [y, x] = divide(pixel, a.mixed_width);
        const bool is_real = (y < job.lines) & (x < job.columns) & (filter < a.filters);
        filter = lesser(filter, a.filters - OUTPUT_VECTOR);
        visit(sums, Place{job.result(a, lesser(y, job.lines - 1), lesser(x, job.columns - 1)), filter, filter}, is_real);
    });
}

using Filler = Either<EXPANDS, Expander, Copier>;

DEVICE void store_slabs(const Arguments& a, const Job& job, Shared& shared) {
    Filler filler(a, job);
    const int lane = thread_index() % LANES, pitch = a.depthwise.y_pitch;
    ROLLED for (int first = job.channel; first < job.end_channel; first += SLAB) {
        const TapLoader taps(a, first);
        filler.fill(shared, first, [&]() INLINED { taps.finish(shared); });
        lds_barrier();
        const int channel = first + lane * VECTOR;
        Pack<float, VECTOR> share{};
        if (channel < a.channels)
            convolve(a, shared, channel, [&](const auto& results, int y, int x, int r, int c) {
                const bool is_real = (r < job.lines - y) & (c < job.columns - x);
                const Place at = {job.result(a, y, x), channel, channel, r * a.output_width + c};
                a.depthwise.y.store_if(is_real, at.index(pitch), results);
                if (is_real) add_to(share.items, results);
            });
        if constexpr (FINDS_MEANS) {
            UNROLL for (int v = 0; v < VECTOR; ++v) shared.means.shares[thread_index() / LANES][lane * VECTOR + v] = share[v];
            shared.means.report(a.means, job.image, job.tile, first);
        }
    }
    if constexpr (FINDS_MEANS)
        shared.means.gather(a.means, job.image, job.image * a.parts.value + job.part, job.channel, job.end_channel);
}

DEVICE void project_slabs(const Arguments& a, const Job& job, Shared& shared) {
    using FilterLoader = TileLoader<PROJECTED_FILTERS, SLAB_CHUNKS, TERMS>;
    const Epilogue& e = a.projection;
    Filler filler(a, job);
    Projected tile;
    tile.seed<OUTPUT_VECTOR>(job.part * PROJECTED_FILTERS, [&](int filter) {
        return bias_of<OUTPUT_VECTOR>(e, a.projection_weights, lesser(filter, a.filters - OUTPUT_VECTOR), blockIdx.y == 0);
    });
    if (e.z && blockIdx.y == 0)
        each_place(a, job, tile, [&](float* sums, Place at, bool) { add_z<OUTPUT_VECTOR>(e, at, sums); });
    const int own = thread_index() % LANES * VECTOR;
    ROLLED for (int first = job.channel; first < job.end_channel; first += SLAB) {
        const TapLoader taps(a, first);
        FilterLoader filters;
        filler.fill(shared, first, [&]() INLINED { taps.finish(shared); });
        const int depth = first + FilterLoader::depth(0);
        UNROLL for (int i = 0; i < FilterLoader::OWN_ROWS; ++i) {
            const int filter = real_row(job.part * PROJECTED_FILTERS + dealt_filter(FilterLoader::row(i)), a.filters);
            filters.start(shared.mixed.filters(), i, 0, a.projection_weights, filter * a.channels, depth, depth < a.channels);
        }
        commit_copies();
        lds_barrier();
        const int channel = lesser(first + own, a.channels - VECTOR);
        convolve(a, shared, channel, [&](const auto& results, int y, int x, int r, int c) {
            Chunk& chunk = shared.mixed.pixels(0).at(c, (y + r) * a.mixed_width.value + x, own / TERMS);
            const auto words = bit_cast<Vector>(convert<Element>(results));
            reinterpret_cast<Vector*>(&chunk)[own % TERMS / VECTOR] = first + own < a.channels ? words : Vector{};
        });
        await_copies_except<0>();
        filters.finish(shared.mixed.filters());
        lds_barrier();
        tile.multiply(shared.mixed);
    }
    if (!tile.gather_blocks(a, shared.means.is_last)) return;
    each_place(a, job, tile, [&](float* sums, Place at, bool is_real) { finish_and_store<OUTPUT_VECTOR>(e, at, sums, is_real); });
}

KERNEL separable(const Arguments a) {
    if constexpr (PROJECTS) project_slabs(a, Job(a), block_memory<Shared>());
    else store_slabs(a, Job(a), block_memory<Shared>());
}
