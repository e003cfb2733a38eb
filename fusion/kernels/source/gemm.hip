// NHWC convolution as an implicit GEMM: y[pixel][filter] = sum over depth of x[pixel + tap][channel] *
// weights[filter][tap][channel], then the epilogue. A block computes one tile of one group.
//
// When tiles alone cannot fill the chip, the depth is split too: among the block's waves, and among
// the blocks along the grid's y.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "block_gemm.h"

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
    // Unused if POINTWISE, but for the output's size if PHASED.
    int height, width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
    Divisor output_height, output_width, channels, kernel_width;
    // Unused unless PHASED.
    int phases_down, kept_top, kept_left, kept_height, kept_width;
    Divisor phases_across, phase_filters;
};

constexpr int TILE_DEPTH = TILE_CHUNKS * RUN;
static_assert(STAGES == 2 || !COPIES_NEED_REGISTERS);

using Stage = TileStage<TILE_PIXELS, TILE_FILTERS, TILE_CHUNKS>;
using Accumulator = TileSums<TILE_PIXELS, TILE_FILTERS, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, DEPTH_WAVES>;

union Shared {
    Stage stages[STAGES];
    Pack<float, 4> wave_sums[DEPTH_WAVES > 1 ? (DEPTH_WAVES - 1) * TILE_PIXELS * TILE_FILTERS / 4 : 1];
    int is_last;
};

struct TileOrigin { int group, pixel, filter; };

// Rows past the end repeat the last one; their sums are never stored.
class Loader {
    using Pixels = TileLoader<TILE_PIXELS, TILE_CHUNKS, VECTOR, !POINTWISE>;
    using Filters = TileLoader<TILE_FILTERS, TILE_CHUNKS, VECTOR, false>;
    static constexpr int PIXEL_ROWS = Pixels::OWN_ROWS, FILTER_ROWS = Filters::OWN_ROWS;
    int pixel_start[PIXEL_ROWS], top[PIXEL_ROWS], left[PIXEL_ROWS], filter_start[FILTER_ROWS];
    Pixels pixels;
    Filters filters;

public:
    DEVICE Loader(const Arguments& a, TileOrigin origin) {
        UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) {
            int pixel = lesser(origin.pixel + Pixels::row(i), a.pixels - 1);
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
            const int own = Filters::row(i), within = own % MATRIX_FILTERS;
            const int filter = lesser(origin.filter + own - within + Matrix::filter_in_row(within), a.filters - 1);
            filter_start[i] = origin.group * a.weights_group_pitch + filter * a.weights_pitch;
        }
    }

    DEVICE void start(const Arguments& a, Stage& stage, int step) {
        UNROLL for (int piece = 0; piece < Pixels::PIECES; ++piece) {
            const int k = Pixels::depth(step, piece);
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
                pixels.start(stage.pixels(), i, piece, a.x, pixel_start[i] + offset, present);
            }
            UNROLL for (int i = 0; i < FILTER_ROWS; ++i)
                filters.start(stage.filters(), i, piece, a.weights, filter_start[i] + k, in_depth);
        }
    }

    DEVICE void finish(Stage& stage) const {
        UNROLL for (int piece = 0; piece < Pixels::PIECES; ++piece) {
            pixels.finish(stage.pixels(), piece);
            filters.finish(stage.filters(), piece);
        }
    }
};

// Calls `visit(sums, place, is_real)` on each OUTPUT_VECTOR sums. A place is readable even if not real.
template <class Visit> DEVICE void each_place(const Arguments& a, TileOrigin origin, Accumulator& tile, Visit visit) {
    tile.each_vector<OUTPUT_VECTOR>(origin.pixel, origin.filter, [&](float* sums, int pixel, int filter) {
        bool is_real = pixel < a.pixels && filter < a.filters;
        int filters = a.filters;
        pixel = lesser(pixel, a.pixels - 1);
        filter = lesser(filter, a.filters - OUTPUT_VECTOR);
        if constexpr (PHASED) {  // A ConvTranspose: the filter's phase says where between the pixels it lands.
            const auto [line, x] = divide(pixel, a.output_width);
            const auto [image, y] = divide(line, a.output_height);
            const auto [phase, own_filter] = divide(filter, a.phase_filters);
            const auto [phase_y, phase_x] = divide(phase, a.phases_across);
            const int row = y * a.phases_down + phase_y - a.kept_top;
            const int column = x * a.phases_across.value + phase_x - a.kept_left;
            is_real &= inside(row, a.kept_height) & inside(column, a.kept_width);
            pixel = is_real ? (image * a.kept_height + row) * a.kept_width + column : 0;
            filter = own_filter;
            filters = a.phase_filters.value;
        }
        visit(sums, Place{pixel, origin.group * a.y_group_pitch + filter, origin.group * filters + filter}, is_real);
    });
}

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
        if (e.bias) each_place(a, origin, accumulator, bias);
        if (e.z) each_place(a, origin, accumulator, z);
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

    if constexpr (DEPTH_WAVES > 1) accumulator.gather_waves(shared.wave_sums);
    if (a.splits > 1 && !accumulator.gather_blocks(a.partial_sums, a.arrivals, a.splits, shared.is_last)) return;
    if (Accumulator::is_owner())
        each_place(a, origin, accumulator, [&](float* sums, Place at, bool is_real) {
            if (is_real) finish_and_store<OUTPUT_VECTOR>(e, at, sums);
        });
}
