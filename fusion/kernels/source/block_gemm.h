// The parts of a product that one block computes: tiles on their way to LDS, and sums in registers.
// Where rows come from, and where sums go, is up to the kernel.
#pragma once
#include "matrix.h"

// Copies ROWS rows to LDS. A thread moves the same chunk of several rows, in pieces of VECTOR elements.
template <int ROWS, int CHUNKS, int VECTOR, bool READ_AGAIN> class TileLoader {
    static constexpr int ROW_STEP = THREADS / CHUNKS;
    static_assert(ROW_STEP % 8 == 0 && ROWS % ROW_STEP == 0);
    TileCopy<Element, VECTOR, READ_AGAIN> copies[ROWS / ROW_STEP][RUN / VECTOR];

    static DEVICE int chunk() { return thread_index() % CHUNKS; }
    static DEVICE void* slot(Swizzled<CHUNKS> tile, int i, int piece) {
        return reinterpret_cast<Element*>(&tile.at(i * ROW_STEP, row(0), chunk())) + piece * VECTOR;
    }

public:
    static constexpr int OWN_ROWS = ROWS / ROW_STEP, PIECES = RUN / VECTOR;
    static DEVICE int row(int i) { return i * ROW_STEP + thread_index() / CHUNKS; }
    static DEVICE int depth(int step, int piece) { return step * CHUNKS * RUN + chunk() * RUN + piece * VECTOR; }

    DEVICE void start(Swizzled<CHUNKS> tile, int i, int piece, Input<Element> source, int index, bool is_present) {
        copies[i][piece].start(slot(tile, i, piece), source, index, is_present);
    }
    DEVICE void finish(Swizzled<CHUNKS> tile, int piece) const {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i) copies[i][piece].finish(slot(tile, i, piece));
    }
};

// One step's operands, in LDS.
template <int PIXELS, int FILTERS, int CHUNKS> struct TileStage {
    Chunk chunks[(PIXELS + FILTERS) * CHUNKS];
    DEVICE Swizzled<CHUNKS> pixels(int first = 0) { return {chunks + first * CHUNKS}; }
    DEVICE Swizzled<CHUNKS> filters(int first = 0) { return pixels(PIXELS + first); }
};

// One wave's share of a tile. Partial sums are added in a fixed order, so results repeat exactly.
template <int PIXELS, int FILTERS, int CHUNKS, int PIXEL_WAVES, int FILTER_WAVES, int DEPTH_WAVES> class TileSums {
    static constexpr int WAVE_PIXELS = PIXELS / PIXEL_WAVES, WAVE_FILTERS = FILTERS / FILTER_WAVES;
    static constexpr int WAVE_CHUNKS = CHUNKS / DEPTH_WAVES;
    static constexpr int PIXEL_BLOCKS = WAVE_PIXELS / MATRIX_PIXELS, FILTER_BLOCKS = WAVE_FILTERS / MATRIX_FILTERS;
    static constexpr int OWNERS = PIXEL_WAVES * FILTER_WAVES * WAVE_SIZE;  // the threads that end up with the sums
    static_assert(WAVE_CHUNKS % MATRIX_CHUNKS == 0 && THREADS == OWNERS * DEPTH_WAVES);
    static constexpr int QUADS = PIXEL_BLOCKS * FILTER_BLOCKS * RUNS * RUN / 4;
    Sums sums[PIXEL_BLOCKS][FILTER_BLOCKS] = {};

    static DEVICE int first_filter() { return wave_index() % FILTER_WAVES * WAVE_FILTERS; }
    static DEVICE int first_pixel() { return wave_index() / FILTER_WAVES % PIXEL_WAVES * WAVE_PIXELS; }
    static DEVICE int depth_wave() { return DEPTH_WAVES == 1 ? 0 : thread_index() / OWNERS; }

    // Calls `visit(sums, index)` on each four sums; `index` places them in a tile's worth of such quads.
    template <class Visit> DEVICE void each_quad(Visit visit) {
        UNROLL for (int q = 0; q < QUADS; ++q) {
            const int run = q * 4 / RUN, block = run / RUNS;
            visit(&sums[block / FILTER_BLOCKS][block % FILTER_BLOCKS][run % RUNS][q * 4 % RUN],
                  q * OWNERS + thread_index() % OWNERS);
        }
    }
    static DEVICE Pack<float, 4> quad(const float* first) { return {{first[0], first[1], first[2], first[3]}}; }

public:
    static DEVICE bool is_owner() { return depth_wave() == 0; }

    // Calls `visit(sums, pixel, filter)` on each N sums, for a tile that starts at these.
    template <int N, class Visit> DEVICE void each_vector(int tile_pixel, int tile_filter, Visit visit) {
        UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i)
            UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j)
                UNROLL for (int n = 0; n < RUNS * RUN; n += N)
                    visit(&sums[i][j][n / RUN][n % RUN],
                          tile_pixel + first_pixel() + i * MATRIX_PIXELS + Matrix::pixel_of(n / RUN),
                          tile_filter + first_filter() + j * MATRIX_FILTERS + Matrix::filter_of(n / RUN) + n % RUN);
    }

    DEVICE void multiply(TileStage<PIXELS, FILTERS, CHUNKS>& stage) {
        _Pragma("unroll Matrix::STEP_UNROLL") for (int offset = 0; offset < WAVE_CHUNKS; offset += MATRIX_CHUNKS) {
            const int chunk = depth_wave() * WAVE_CHUNKS + offset;
            Matrix::Filters filters[FILTER_BLOCKS];
            UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j)
                filters[j] = Matrix::load_filters(stage.filters(first_filter()), j * MATRIX_FILTERS, chunk);
            UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i) {
                const auto pixels = Matrix::load_pixels(stage.pixels(first_pixel()), i * MATRIX_PIXELS, chunk);
                UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j) Matrix::multiply(sums[i][j], pixels, filters[j]);
            }
        }
    }

    DEVICE void gather_waves(Pack<float, 4>* wave_sums) {
        barrier();
        if (!is_owner())
            each_quad([&](float* own, int q) { wave_sums[(depth_wave() - 1) * QUADS * OWNERS + q] = quad(own); });
        barrier();
        if (is_owner())
            UNROLL for (int wave = 0; wave < DEPTH_WAVES - 1; ++wave)
                each_quad([&](float* own, int q) { add_to(own, wave_sums[wave * QUADS * OWNERS + q]); });
    }

    // True in the one block that is left with the whole sums.
    DEVICE bool gather_blocks(Output<float> partial_sums, Output<int> arrivals, int splits, int& flag) {
        const auto index = [&](int split, int q) { return ((block_index() * splits + split) * QUADS * OWNERS + q) * 4; };
        if (is_owner()) each_quad([&](float* own, int q) { partial_sums.store(index(blockIdx.y, q), quad(own)); });
        if (!arrives_last(arrivals, block_index(), splits, flag)) return false;
        if (is_owner()) {
            *this = {};
            for (int split = 0; split < splits; ++split)
                each_quad([&](float* own, int q) { add_to(own, partial_sums.load<4>(index(split, q))); });
        }
        return true;
    }
};
