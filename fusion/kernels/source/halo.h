// An implicit GEMM whose block keeps all the inputs under its tile in the LDS, so that the taps share them. A step is
// some channels, under every tap. Filters of several groups share a tile, as a matrix with zeros between its blocks.
//
// The result may go on through the LDS, to a MaxPool or to the mean of each plane.
#pragma once
#include "halo_operands.h"

using Tile = TileSums<TILE_PIXELS, TILE_FILTERS, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, DEPTH_WAVES, LayerProducts>;
constexpr int N = OUTPUT_VECTOR, ROW_VECTORS = TILE_FILTERS / N, MEAN_PARTS = THREADS / ROW_VECTORS;
using Vector = Words<N * sizeof(Cell)>;

struct Results {
    Vector rows[POOLS || FINDS_MEANS ? TILE_PIXELS : 1][ROW_VECTORS + 1];  // one more, against bank conflicts
    MeanShares<FINDS_MEANS ? MEAN_PARTS : 1, TILE_FILTERS> means;
};
union Shared {
    Stage stages[STAGES];
    Tile::WaveSums wave_sums;
    Results results;
    int is_last;
};

class Products {
    static constexpr int HALVES = TILE_PIXELS / PIXEL_WAVES / 8;  // of blocks of pixels
    const Arguments& a;
    int cells[HALVES];

    // A stage, as one tap sees it.
    struct Tap {
        static constexpr bool HAS_FILTERS = true;
        Chunk *halo, *weights;
        const int* cells;

        DEVICE Chunk& at(int first, int, int chunk) const { return Halo{halo}.at(0, cells[first / 8], chunk); }
        DEVICE Tap pixels(int) const { return *this; }
        DEVICE Swizzled<TILE_CHUNKS> filters(int first) const { return {weights + first * TILE_CHUNKS}; }
    };

public:
    Tile tile;

    DEVICE explicit Products(const Arguments& a) : a(a) {}
    DEVICE void find_cells(const Job& job) {
        UNROLL for (int i = 0; i < HALVES; ++i) cells[i] = job.cell_under(a, Tile::first_pixel() + i * 8 + Matrix::pixel_row());
    }

    template <class Copies = bool, class Meanwhile = Idle>
    DEVICE void multiply(Stage& stage, const Copies& = {}, Meanwhile meanwhile = {}) {
        constexpr int ACROSS = TAPS / KERNEL_HEIGHT, LINE_UNROLL = MATRIX_CHUNKS > 1 ? KERNEL_HEIGHT : 1;
        _Pragma("unroll LINE_UNROLL") for (int y = 0; y < KERNEL_HEIGHT; ++y)
            UNROLL for (int x = 0; x < ACROSS; ++x) {
                const int reach = x * DILATION_X;
                const int offset = y * DILATION_Y * a.line_cells.value + reach % STRIDE_X * a.phase_cells.value + reach / STRIDE_X;
                Tap tap = {stage.halo + offset, stage.filters + (y * ACROSS + x) * TILE_FILTERS * TILE_CHUNKS, cells};
                tile.multiply(tap, false, [&]() INLINED { if (x == 0 && y == 0) meanwhile(); });
                if constexpr (MATRIX_CHUNKS > 1 && WAVE_SIZE == 32 && COPIES_NEED_REGISTERS) tile.settle_sums();
            }
    }
};

// Calls `visit(sums, place, is_real, pixel, filter)` on each N sums. The last two count from the tile's first.
template <class Visit> DEVICE void each_result(const Arguments& a, const Job& job, Tile& tile, Visit visit) {
    tile.each_vector<N, 1>(0, 0, [&](Sum* sums, int pixel, int own_filter, Slot slot) INLINED {
        const auto result = job.result(a, pixel);
        const int filter = lesser(job.filter + own_filter, a.filters - N);
        const Place at = {result.line * a.output_width + result.column, filter, filter, 0, slot.ordinal};
        visit(sums, at, result.is_real & (job.filter + own_filter < a.filters), pixel, own_filter);
    });
}
template <class Visit> DEVICE void each_place(const Arguments& a, const Job& job, Tile& tile, Visit visit) {
    each_result(a, job, tile, [&](Sum* sums, Place at, bool is_real, int, int) INLINED { visit(sums, at, is_real); });
}

// A maximum does not mind repeats, so a tap in the padding takes the nearest result.
DEVICE void store_maxima(const Arguments& a, const Job& job, const Results& results) {
    const int vector = thread_index() % ROW_VECTORS, filter = job.filter + vector * N;
    const int pixels = filter < a.filters ? a.pooled_lines * a.pooled_columns.value : 0;
    ROLLED for (int own = thread_index() / ROW_VECTORS; own < pixels; own += THREADS / ROW_VECTORS) {
        const auto [line, column] = divide(own, a.pooled_columns);
        const int y = job.down * a.pooled_lines + line, x = job.across * a.pooled_columns.value + column;
        if (y >= a.pooled_height || x >= a.pooled_width) continue;
        Pack<Cell, N> most;
        UNROLL for (int tap = 0; tap < POOL_HEIGHT * POOL_WIDTH; ++tap) {
            const int down = greater(lesser(y * POOL_STRIDE_Y - a.pool_top + tap / POOL_WIDTH, a.strip_lines - 1), 0);
            const int across = greater(lesser(x * POOL_STRIDE_X - a.pool_left + tap % POOL_WIDTH, a.output_width - 1), 0);
            const Vector next = results.rows[(down - job.top) * a.tile_width.value + across - job.left][vector];
            most = tap ? maxima(most, bit_cast<Pack<Cell, N>>(next)) : bit_cast<Pack<Cell, N>>(next);
        }
        a.epilogue.y.store(((job.strip * a.pooled_height + y) * a.pooled_width + x) * a.epilogue.y_pitch + filter, most);
    }
}

// Leaves the sums with their owners. False in a block that has handed its own to another.
template <class Meanwhile> DEVICE bool sum_up(const Arguments& a, const Job& job, Products& products, Meanwhile meanwhile) {
    Shared& shared = block_memory<Shared>();
    const Epilogue& e = a.epilogue;
    Either<PICTURE, PictureRows, HaloRows> rows(a, job);
    Tile& tile = products.tile;
    const auto channel_of = [&](int filter) { return lesser(job.filter + filter, a.filters - N); };
    multiply_all<IS_ONE_STEP>(shared.stages, job.steps, rows, products, [&]() INLINED {
        products.find_cells(job);
        const bool seeds = tile.is_owner() && blockIdx.y == 0;
        tile.seed<N>(0, [&](int filter) { return bias_of<N>(e, a.weights, channel_of(filter), seeds); });
        meanwhile(seeds);
    });
    subtract_zeros<N>(e, tile, (IS_ONE_STEP ? 1 : job.steps) * (TAPS * STEP_DEPTH / DEPTH_WAVES), channel_of);
    tile.gather_waves(shared.wave_sums);
    return IS_ONE_STEP || IS_GROUPED || FINDS_MEANS || tile.gather_blocks(a, shared.is_last);
}

// In the LDS. For a mean they are stored too, and those that are not real are 0.
DEVICE Results& keep_results(const Arguments& a, const Job& job, Tile& tile) {
    const Epilogue& e = a.epilogue;
    Results& results = block_memory<Shared>().results;
    lds_barrier();
    if (tile.is_owner())
        each_result(a, job, tile, [&](Sum* sums, Place at, bool is_real, int pixel, int filter) INLINED {
            Finisher<Ending, N>(e, at.channel).apply([&](auto finished) INLINED {
                const auto y = as_cells(finished(sums, at), 0);
                if constexpr (FINDS_MEANS) e.y.store_if(is_real, at.index(e.y_pitch), y);
                results.rows[pixel][filter / N] = POOLS || is_real ? bit_cast<Vector>(y) : Vector{};
            });
        });
    lds_barrier();
    return results;
}
