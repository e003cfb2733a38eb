// A depthwise convolution with the 1x1 layer before it, the one after it, or both. What lies between them stays in the
// LDS. A block has a tile of one image, and takes the channels a slab at a time:
//
//     x --expand--> halo --depthwise--> mixed --project--> sums
//
// Unless it EXPANDS, the halo is a copy of x. Unless it PROJECTS, the depthwise layer stores its results, and may
// find the mean of each plane. Neighbouring tiles each expand the rim that they share. A slab is loaded while the
// one before it is convolved.
#pragma once
#include "patch.h"
#include "separable_operands.h"

// Calls `visit(results, y, x, r, c)` on each pixel of the thread's patches, by their places in the tile and its own in them.
template <class Visit> DEVICE void convolve(const Arguments& a, Shared& shared, int channel, Visit visit) {
    const Finisher<DepthwiseEnding, VECTOR> finisher(a.depthwise, channel);
    using Vector = Words<VECTOR * sizeof(Cell)>;
    constexpr int PITCH = CELL_PITCH * RUN / VECTOR;
    const int lane = thread_index() % LANES;
    ROLLED for (int index = thread_index() / LANES; index < a.patches; index += PATCHES_AT_ONCE) {
        const auto [down, across] = divide(index, a.patch_columns);
        const int y = down * ROWS, x = across * COLUMNS;
        const Vector* corner =
            reinterpret_cast<const Vector*>(shared.halo) + (y * STRIDE_Y * a.halo_width.value + x * STRIDE_X) * PITCH + lane;
        const auto bias = shared.depthwise_bias[lane];
        PatchSums<float> patch;
        UNROLL for (int i = 0; i < ROWS * COLUMNS * VECTOR; ++i)
            patch.sums[i / VECTOR / COLUMNS][i / VECTOR % COLUMNS][i % VECTOR] = first_sum(bias[i % VECTOR]);
        patch.add_window(
            [&](int line, int column) {
                const Vector words = (corner + line * a.halo_width.value * PITCH)[column * PITCH];
                return convert<float>(bit_cast<Pack<Cell, VECTOR>>(words));
            },
            [&](int tap, int) { return shared.taps[tap][lane]; });
        finisher.apply([&](const auto& finished) INLINED {
            UNROLL for (int r = 0; r < ROWS; ++r)
                UNROLL for (int c = 0; c < COLUMNS; ++c) {
                    Sum sums[VECTOR];
                    UNROLL for (int v = 0; v < VECTOR; ++v) sums[v] = last_sum(patch.sums[r][c][v], bias[v]);
                    visit(finished(sums), y, x, r, c);
                }
        });
    }
}

// Calls `visit(sums, place, is_real)` on each OUTPUT_VECTOR sums of the projection.
template <class Visit> DEVICE void each_place(const Arguments& a, const Job& job, Projected& tile, Visit visit) {
    tile.each_vector<OUTPUT_VECTOR, 1>(0, job.part * PROJECTED_FILTERS, [&](Sum* sums, int pixel, int filter, Slot) INLINED {
        const auto [y, x] = divide(pixel, a.mixed_width);
        const bool is_real = (y < job.lines) & (x < job.columns) & (filter < a.filters);
        filter = lesser(filter, a.filters - OUTPUT_VECTOR);
        visit(sums, Place{job.result(a, lesser(y, job.lines - 1), lesser(x, job.columns - 1)), filter, filter}, is_real);
    });
}

using Filler = Either<EXPANDS, Expander, Copier>;

// Calls `meanwhile(first channel)` as each slab is filled in, and `use(first channel)` when it is there.
template <class Meanwhile, class Use>
DEVICE void each_slab(const Job& job, Shared& shared, Filler& filler, Meanwhile meanwhile, Use use) {
    commit_copies();
    ROLLED for (int first = job.channel; first < job.end_channel; first += SLAB) {
        filler.fill(shared, first);
        meanwhile(first);
        commit_copies();
        lds_barrier();
        if (first + SLAB < job.end_channel) filler.start(shared, first + SLAB);
        commit_copies();
        keep_order();
        use(first);
    }
}

DEVICE void store_slabs(const Arguments& a, const Job& job, Shared& shared) {
    const int lane = thread_index() % LANES, pitch = a.depthwise.y_pitch;
    Filler filler(a, job, shared);
    each_slab(job, shared, filler, [](int) {}, [&](int first) INLINED {
        const int channel = first + lane * VECTOR;
        Pack<float, VECTOR> share{};
        if (channel < a.channels)
            convolve(a, shared, channel, [&](const auto& results, int y, int x, int r, int c) {
                const bool is_real = (r < job.lines - y) & (c < job.columns - x);
                const Place at = {job.result(a, y, x), channel, channel, r * a.output_width + c};
                a.depthwise.y.store_if(is_real, at.index(pitch), settled(results));
                if constexpr (FINDS_MEANS) if (is_real) add_to(share.items, results);
            });
        if constexpr (FINDS_MEANS) {
            UNROLL for (int v = 0; v < VECTOR; ++v) shared.means.shares[thread_index() / LANES][lane * VECTOR + v] = share[v];
            shared.means.report(a.means, job.image, job.tile, first);
        }
    });
    if constexpr (FINDS_MEANS)
        shared.means.gather(a.means, job.image, job.image * a.parts.value + job.part, job.channel, job.end_channel);
}

DEVICE void project_slabs(const Arguments& a, const Job& job, Shared& shared) {
    using FilterLoader = TileLoader<PROJECTED_FILTERS, SLAB_CHUNKS, TERMS>;
    const Epilogue& e = a.projection;
    Filler filler(a, job, shared);
    Projected tile;
    const auto places = [&](auto visit) INLINED { each_place(a, job, tile, visit); };
    const auto channel_of = [&](int filter) { return lesser(job.part * PROJECTED_FILTERS + filter, a.filters - OUTPUT_VECTOR); };
    tile.seed<OUTPUT_VECTOR>(0, [&](int filter) {
        return bias_of<OUTPUT_VECTOR>(e, a.projection_weights, channel_of(filter), blockIdx.y == 0);
    });
    if (blockIdx.y == 0) seed_with_z<OUTPUT_VECTOR>(e, places);
    const int own = thread_index() % LANES * VECTOR;
    FilterLoader filters;
    const auto load_filters = [&](int first) INLINED {
        const int depth = first + FilterLoader::depth(0);
        UNROLL for (int i = 0; i < FilterLoader::OWN_ROWS; ++i) {
            const int filter = real_row(job.part * PROJECTED_FILTERS + dealt_filter(FilterLoader::row(i)), a.filters);
            filters.start(shared.mixed.filters(), i, 0, a.projection_weights, filter * a.channels, depth, depth < a.channels);
        }
    };
    each_slab(job, shared, filler, load_filters, [&](int first) INLINED {
        const int channel = lesser(first + own, a.channels - VECTOR);
        convolve(a, shared, channel, [&](const auto& results, int y, int x, int r, int c) {
            Chunk& chunk = shared.mixed.pixels(0).at(c, (y + r) * a.mixed_width.value + x, own / TERMS);
            auto words = as_terms(results);
            if (first + own >= a.channels) words = padding_of<VECTOR>(e);
            reinterpret_cast<decltype(words)*>(&chunk)[own % TERMS / VECTOR] = words;
        });
        await_copies_except<1>();
        filters.finish(shared.mixed.filters());
        lds_barrier();
        tile.multiply(shared.mixed);
    });
    subtract_zeros<OUTPUT_VECTOR>(e, tile, (job.end_channel - job.channel + SLAB - 1u) / SLAB * SLAB, channel_of);
    if (!tile.gather_blocks(a, shared.means.is_last)) return;
    places([&](Sum* sums, Place at, bool is_real) { finish_and_store<OUTPUT_VECTOR>(e, at, sums, is_real); });
}

DEVICE void separate(const Arguments& a) {
    if constexpr (PROJECTS) project_slabs(a, Job(a), block_memory<Shared>());
    else store_slabs(a, Job(a), block_memory<Shared>());
}
