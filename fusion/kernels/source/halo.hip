// An implicit GEMM whose block keeps all the inputs under its tile in the LDS, so that the taps share them. A step is
// some channels, under every tap. Filters of several groups share a tile, as a matrix with zeros between its blocks.
//
// The result may go on through the LDS, to a MaxPool or to the mean of each plane.
#include "arithmetic.h"
#include "generated.h"
#include "epilogue.h"
#include "halo.h"

using Tile = TileSums<TILE_PIXELS, TILE_FILTERS, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, DEPTH_WAVES>;
constexpr int N = OUTPUT_VECTOR, ROW_VECTORS = TILE_FILTERS / N, MEAN_PARTS = THREADS / ROW_VECTORS;
using Vector = Words<N * sizeof(Element)>;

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
template <class Visit> DEVICE void each_place(const Arguments& a, const Job& job, Tile& tile, Visit visit) {
    tile.each_vector<N, 1>(0, 0, [&](float* sums, int pixel, int own_filter, Slot slot) INLINED {
        const auto result = job.result(a, pixel);
        const int filter = lesser(job.filter + own_filter, a.filters - N);
        const Place at = {result.line * a.output_width + result.column, filter, filter, 0, slot.ordinal};
        visit(sums, at, result.is_real & (job.filter + own_filter < a.filters), pixel, own_filter);
    });
}

// One result with its bias and Z, term by term.
DEVICE float plain_sum(const Arguments& a, int pixel, int filter) {
    const auto [image, y] = divide(pixel / a.output_width, a.output_height);
    const int first = Job::group_start(a, filter), channels = PICTURE ? PICTURE_CHANNELS : a.group_depth;
    float sum = a.epilogue.bias ? convert<float>(a.epilogue.bias[filter]) : 0.0f;
    if (a.epilogue.z) sum += convert<float>(a.epilogue.z[pixel * a.epilogue.z_pitch + filter]);
    ROLLED for (int tap = 0; tap < KERNEL_HEIGHT * KERNEL_WIDTH; ++tap) {
        const int tap_y = tap / KERNEL_WIDTH, tap_x = tap % KERNEL_WIDTH;
        const int down = y * STRIDE_Y - a.pad_top + tap_y * DILATION_Y;
        const int across = pixel % a.output_width * STRIDE_X - a.pad_left + tap_x * DILATION_X;
        const int start = image * a.image_stride + down * a.line_stride + across * a.pixel_stride;
        const int weights = filter * a.filter_pitch + (PICTURE ? tap_y * a.tap_pitch + tap_x * 4 : tap * a.tap_pitch);
        const bool is_present = inside(down, a.height) && inside(across, a.width);
        ROLLED for (int c = 0; c < channels; ++c) {
            const float x = is_present ? convert<float>(a.x[start + (first + c) * a.channel_stride]) : 0.0f;
            sum += x * convert<float>(a.weights[weights + c]);
        }
    }
    return sum;
}

// The zeros among the filters meet inputs that are not theirs, and would make a NaN of an infinity there.
// So a lane that has any computes its results again.
DEVICE void mend_strays(const Arguments& a, const Job& job, Tile& tile) {
    float total = 0.0f;
    tile.each_vector<N, 1>(0, 0, [&](float* sums, int, int, Slot) { UNROLL for (int n = 0; n < N; ++n) total += sums[n]; });
    if (total == total) return;
    ROLLED for (int ordinal = 0; ordinal < Tile::COUNT; ++ordinal) {
        int own_pixel = 0, own_filter = 0;
        tile.each_vector<N, 1>(0, job.filter, [&](float*, int pixel, int filter, Slot slot) {
            if (slot.ordinal == ordinal / N) own_pixel = pixel, own_filter = filter + ordinal % N;
        });
        const auto result = job.result(a, own_pixel);
        const float sum = plain_sum(a, result.line * a.output_width + result.column, lesser(own_filter, a.filters - 1));
        tile.each_vector<N, 1>(0, 0, [&](float* sums, int, int, Slot slot) {
            UNROLL for (int n = 0; n < N; ++n) sums[n] = slot.ordinal * N + n == ordinal ? sum : sums[n];
        });
    }
}

// A maximum does not mind repeats, so a tap in the padding takes the nearest result.
DEVICE void store_maxima(const Arguments& a, const Job& job, const Results& results) {
    const int vector = thread_index() % ROW_VECTORS, filter = job.filter + vector * N;
    const int pixels = filter < a.filters ? a.pooled_lines * a.pooled_columns.value : 0;
    ROLLED for (int own = thread_index() / ROW_VECTORS; own < pixels; own += THREADS / ROW_VECTORS) {
        const auto [line, column] = divide(own, a.pooled_columns);
        const int y = job.down * a.pooled_lines + line, x = job.across * a.pooled_columns.value + column;
        if (y >= a.pooled_height || x >= a.pooled_width) continue;
        Pack<Element, N> most;
        UNROLL for (int tap = 0; tap < POOL_HEIGHT * POOL_WIDTH; ++tap) {
            const int down = greater(lesser(y * POOL_STRIDE_Y - a.pool_top + tap / POOL_WIDTH, a.strip_lines - 1), 0);
            const int across = greater(lesser(x * POOL_STRIDE_X - a.pool_left + tap % POOL_WIDTH, a.output_width - 1), 0);
            const Vector next = results.rows[(down - job.top) * a.tile_width.value + across - job.left][vector];
            most = tap ? maxima(most, bit_cast<Pack<Element, N>>(next)) : bit_cast<Pack<Element, N>>(next);
        }
        a.epilogue.y.store(((job.strip * a.pooled_height + y) * a.pooled_width + x) * a.epilogue.y_pitch + filter, most);
    }
}

DEVICE void store_means(const Arguments& a, const Job& job, Results& results) {
    const int vector = thread_index() % ROW_VECTORS, part = thread_index() / ROW_VECTORS;
    Pack<float, N> share{};
    UNROLL for (int first = 0; first < TILE_PIXELS; first += MEAN_PARTS)
        if (first + MEAN_PARTS <= TILE_PIXELS || first + part < TILE_PIXELS)
            add_to(share.items, convert<float>(bit_cast<Pack<Element, N>>(Vector(results.rows[first + part][vector]))));
    UNROLL for (int n = 0; n < N; ++n) results.means.shares[part][vector * N + n] = share[n];
    results.means.report(a.means, job.strip, job.down * a.tiles_across.value + job.across, job.filter);
    results.means.gather(a.means, job.strip, job.strip * a.filter_tiles.value + job.filter_tile, job.filter, job.filter + 1);
}

KERNEL halo(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const Epilogue& e = a.epilogue;
    const Job job(a);
    Either<PICTURE, PictureRows, HaloRows> rows(a, job);
    Products products(a);
    Tile& tile = products.tile;
    const auto meanwhile = [&]() INLINED {
        products.find_cells(job);
        const bool seeds = tile.is_owner() && blockIdx.y == 0;
        tile.seed<N>(job.filter, [&](int filter) { return bias_of<N>(e, a.weights, lesser(filter, a.filters - N), seeds); });
        if (e.z && seeds) each_place(a, job, tile, [&](float* sums, Place at, bool, int, int) { add_z<N>(e, at, sums); });
    };
    multiply_all<IS_ONE_STEP>(shared.stages, job.steps, rows, products, meanwhile);
    tile.gather_waves(shared.wave_sums);
    if (!IS_ONE_STEP && !IS_GROUPED && !FINDS_MEANS && !tile.gather_blocks(a, shared.is_last)) return;
    if constexpr (HAS_STRAYS) if (tile.is_owner()) mend_strays(a, job, tile);
    if constexpr (POOLS || FINDS_MEANS) {
        lds_barrier();
        if (tile.is_owner())
            each_place(a, job, tile, [&](float* sums, Place at, bool is_real, int pixel, int filter) {
                const auto y = convert<Element>(Finisher<Ending, N>(e, at.channel)(sums, at));
                if (FINDS_MEANS) e.y.store_if(is_real, at.index(e.y_pitch), y);
                shared.results.rows[pixel][filter / N] = POOLS || is_real ? bit_cast<Vector>(y) : Vector{};
            });
        lds_barrier();
        if constexpr (POOLS) store_maxima(a, job, shared.results);
        else store_means(a, job, shared.results);
    } else if (tile.is_owner()) {
        each_place(a, job, tile, [&](float* sums, Place at, bool is_real, int, int) {
            finish_and_store<N>(e, at, sums, is_real);
        });
    }
}
