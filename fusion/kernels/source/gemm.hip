// NHWC convolution as an implicit GEMM: y[pixel][filter] = sum over depth of x[pixel + tap][channel] *
// weights[filter][tap][channel], then the epilogue. A block computes one tile of one group.
//
// When tiles alone cannot fill the chip, the depth is split too: among the block's waves, and among
// the blocks along the grid's y. Partial sums are added in a fixed order, so results repeat exactly.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "matrix.h"

struct Arguments {
    Epilogue epilogue;
    Input<Element> x, weights;
    Output<float> partial_sums;
    Output<int> arrivals;
    int pixels, filters, depth;  // of one group
    int x_pitch, weights_pitch;
    int x_group_pitch, weights_group_pitch, y_group_pitch;
    int splits, steps_per_split;
    Divisor filter_tiles, pixel_tiles;
    // The rest is unused if POINTWISE.
    int height, width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
    Divisor output_height, output_width, channels, kernel_width;
};

constexpr int TILE_DEPTH = TILE_CHUNKS * RUN;
constexpr int WAVE_PIXELS = TILE_PIXELS / PIXEL_WAVES, WAVE_FILTERS = TILE_FILTERS / FILTER_WAVES;
constexpr int WAVE_CHUNKS = TILE_CHUNKS / DEPTH_WAVES;
constexpr int PIXEL_BLOCKS = WAVE_PIXELS / MATRIX_PIXELS, FILTER_BLOCKS = WAVE_FILTERS / MATRIX_FILTERS;
constexpr int OWNERS = PIXEL_WAVES * FILTER_WAVES * WAVE_SIZE;  // the threads that end up with the tile's sums
static_assert(WAVE_CHUNKS % Matrix::CHUNKS == 0 && THREADS == OWNERS * DEPTH_WAVES);
static_assert(STAGES == 2 || !COPIES_NEED_REGISTERS);

struct Stage {
    Chunk chunks[(TILE_PIXELS + TILE_FILTERS) * TILE_CHUNKS];

    DEVICE Swizzled<TILE_CHUNKS> pixels(int first = 0) { return {chunks + first * TILE_CHUNKS}; }
    DEVICE Swizzled<TILE_CHUNKS> filters(int first = 0) { return pixels(TILE_PIXELS + first); }
};

union Shared {
    Stage stages[STAGES];
    Pack<float, 4> wave_sums[DEPTH_WAVES > 1 ? (DEPTH_WAVES - 1) * TILE_PIXELS * TILE_FILTERS / 4 : 1];
    int is_last;
};

struct TileOrigin { int group, pixel, filter; };

// Copies tiles to LDS. A thread moves the same chunk of several rows, in pieces of VECTOR elements.
// Rows past the end repeat the last one; their sums are never stored.
class Loader {
    static constexpr int ROW_STEP = THREADS / TILE_CHUNKS, PIECES = RUN / VECTOR;
    static constexpr int PIXEL_ROWS = TILE_PIXELS / ROW_STEP, FILTER_ROWS = TILE_FILTERS / ROW_STEP;
    static_assert(ROW_STEP % 8 == 0 && TILE_PIXELS % ROW_STEP == 0 && TILE_FILTERS % ROW_STEP == 0);

    int pixel_start[PIXEL_ROWS], top[PIXEL_ROWS], left[PIXEL_ROWS], filter_start[FILTER_ROWS];
    TileCopy<Element, VECTOR, !POINTWISE> pixel_copies[PIXEL_ROWS][PIECES];
    TileCopy<Element, VECTOR, false> filter_copies[FILTER_ROWS][PIECES];

    static DEVICE int row() { return thread_index() / TILE_CHUNKS; }
    static DEVICE int chunk() { return thread_index() % TILE_CHUNKS; }
    static DEVICE void* slot(Swizzled<TILE_CHUNKS> tile, int i, int piece) {
        return reinterpret_cast<Element*>(&tile.at(i * ROW_STEP, row(), chunk())) + piece * VECTOR;
    }

public:
    DEVICE Loader(const Arguments& a, TileOrigin origin) {
        UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) {
            int pixel = lesser(origin.pixel + i * ROW_STEP + row(), a.pixels - 1);
            if constexpr (!POINTWISE) {
                const auto [line, x] = divide(pixel, a.output_width);
                const auto [image, y] = divide(line, a.output_height);
                top[i] = y * a.stride_y - a.pad_top;
                left[i] = x * a.stride_x - a.pad_left;
                pixel = (image * a.height + top[i]) * a.width + left[i];
            }
            pixel_start[i] = origin.group * a.x_group_pitch + pixel * a.x_pitch;
        }
        UNROLL for (int i = 0; i < FILTER_ROWS; ++i) {
            const int own = i * ROW_STEP + row(), within = own % MATRIX_FILTERS;
            const int filter = lesser(origin.filter + own - within + Matrix::filter_in_row(within), a.filters - 1);
            filter_start[i] = origin.group * a.weights_group_pitch + filter * a.weights_pitch;
        }
    }

    DEVICE void start(const Arguments& a, Stage& stage, int step) {
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            const int k = step * TILE_DEPTH + chunk() * RUN + piece * VECTOR;
            const bool in_depth = k < a.depth;
            int down = 0, across = 0, offset = k;
            if constexpr (!POINTWISE) {
                const auto [tap, channel] = divide(k, a.channels);
                const auto [tap_y, tap_x] = divide(tap, a.kernel_width);
                down = tap_y * a.dilation_y;
                across = tap_x * a.dilation_x;
                offset = (down * a.width + across) * a.x_pitch + channel;
            }
            const int height = in_depth ? a.height : 0;
            UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) {
                const bool present =
                    POINTWISE ? in_depth : inside(top[i] + down, height) & inside(left[i] + across, a.width);
                pixel_copies[i][piece].start(slot(stage.pixels(), i, piece), a.x, pixel_start[i] + offset, present);
            }
            UNROLL for (int i = 0; i < FILTER_ROWS; ++i)
                filter_copies[i][piece].start(
                    slot(stage.filters(), i, piece), a.weights, filter_start[i] + k, in_depth);
        }
    }

    DEVICE void finish(Stage& stage) const {
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) pixel_copies[i][piece].finish(slot(stage.pixels(), i, piece));
            UNROLL for (int i = 0; i < FILTER_ROWS; ++i)
                filter_copies[i][piece].finish(slot(stage.filters(), i, piece));
        }
    }
};

// One wave's share of the tile, in registers.
class Accumulator {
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

    // Calls `visit(sums, place, is_real)` on each OUTPUT_VECTOR sums. A place is readable even if not real.
    template <class Visit> DEVICE void each_vector(const Arguments& a, TileOrigin origin, Visit visit) {
        UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i)
            UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j)
                UNROLL for (int n = 0; n < RUNS * RUN; n += OUTPUT_VECTOR) {
                    const int pixel = origin.pixel + first_pixel() + i * MATRIX_PIXELS + Matrix::pixel_of(n / RUN);
                    const int filter =
                        origin.filter + first_filter() + j * MATRIX_FILTERS + Matrix::filter_of(n / RUN) + n % RUN;
                    const int readable = lesser(filter, a.filters - OUTPUT_VECTOR);
                    const Place place = {lesser(pixel, a.pixels - 1), origin.group * a.y_group_pitch + readable,
                                         origin.group * a.filters + readable};
                    visit(&sums[i][j][n / RUN][n % RUN], place, pixel < a.pixels && filter < a.filters);
                }
    }

    DEVICE void multiply(Stage& stage) {
        _Pragma("unroll Matrix::STEP_UNROLL") for (int offset = 0; offset < WAVE_CHUNKS; offset += Matrix::CHUNKS) {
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

    DEVICE void gather_waves(Shared& shared) {
        barrier();
        if (!is_owner())
            each_quad([&](float* own, int q) {
                shared.wave_sums[(depth_wave() - 1) * QUADS * OWNERS + q] = quad(own);
            });
        barrier();
        if (is_owner())
            UNROLL for (int wave = 0; wave < DEPTH_WAVES - 1; ++wave)
                each_quad([&](float* own, int q) { add_to(own, shared.wave_sums[wave * QUADS * OWNERS + q]); });
    }

    // True in the one block that is left with the whole sums.
    DEVICE bool gather_blocks(const Arguments& a, Shared& shared) {
        const auto index = [&](int split, int q) {
            return ((block_index() * a.splits + split) * QUADS * OWNERS + q) * 4;
        };
        if (is_owner()) each_quad([&](float* own, int q) { a.partial_sums.store(index(blockIdx.y, q), quad(own)); });
        if (!arrives_last(a.arrivals, block_index(), a.splits, shared.is_last)) return false;
        if (is_owner()) {
            *this = {};
            for (int split = 0; split < a.splits; ++split)
                each_quad([&](float* own, int q) { add_to(own, a.partial_sums.load<4>(index(split, q))); });
        }
        return true;
    }
};

KERNEL gemm(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    // Filter tiles vary fastest, so that blocks which read the same pixels run together.
    const auto [rest, filter_tile] = divide(block_index(), a.filter_tiles);
    const auto [group, pixel_tile] = divide(rest, a.pixel_tiles);
    const TileOrigin origin = {group, pixel_tile * TILE_PIXELS, filter_tile * TILE_FILTERS};
    const int first_step = blockIdx.y * a.steps_per_split;
    const int end_step = lesser(first_step + a.steps_per_split, (a.depth + TILE_DEPTH - 1) / TILE_DEPTH);

    Loader loader(a, origin);
    UNROLL for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
        if (ahead == 0 || first_step + ahead < end_step) loader.start(a, shared.stages[ahead], first_step + ahead);
        commit_copies();
    }
    const Epilogue& e = a.epilogue;
    Accumulator accumulator;
    if (Accumulator::is_owner() && blockIdx.y == 0) {
        const auto bias = [&](float* sums, Place at, bool) { add_bias<OUTPUT_VECTOR>(e, at, sums); };
        const auto z = [&](float* sums, Place at, bool) { add_z<OUTPUT_VECTOR>(e, at, sums); };
        if (e.bias) accumulator.each_vector(a, origin, bias);
        if (e.z) accumulator.each_vector(a, origin, z);
    }
    loader.finish(shared.stages[0]);

    int current = 0, vacant = STAGES - 1;
    ROLLED for (int step = first_step; step < end_step; ++step) {
        await_copies_except<STAGES - 2>();
        barrier();
        const bool more = step + STAGES - 1 < end_step;
        if (more) loader.start(a, shared.stages[vacant], step + STAGES - 1);
        commit_copies();
        accumulator.multiply(shared.stages[current]);
        if (more) loader.finish(shared.stages[vacant]);
        vacant = current;
        current = current + 1 == STAGES ? 0 : current + 1;
    }

    if constexpr (DEPTH_WAVES > 1) accumulator.gather_waves(shared);
    if (a.splits > 1 && !accumulator.gather_blocks(a, shared)) return;
    if (Accumulator::is_owner())
        accumulator.each_vector(a, origin, [&](float* sums, Place at, bool is_real) {
            if (is_real) finish_and_store<OUTPUT_VECTOR>(e, at, sums);
        });
}
