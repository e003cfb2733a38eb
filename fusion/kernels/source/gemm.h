// NHWC convolution as an implicit GEMM: y[pixel][filter] = sum over depth of x[pixel + tap][channel] *
// weights[filter][tap][channel], then the epilogue. A block computes one tile of one group.
//
// When tiles alone cannot fill the chip, the depth is split too: among the block's waves, and among
// the blocks along the grid's y.
//
// With a SHORTCUT, the depth goes on into a strided 1x1 layer on another input, whose weights follow the main layer's.
//
// A kernel first declares its `Epilogue`, and the type in which x is `Stored`.
#pragma once
#include "block_gemm.h"
#include "prologue.h"

struct alignas(8) Shortcut {
    Epilogue epilogue;  // if its sums are apart
    Input<Stored> x;
    int start;          // along the depth, at the first whole step after the main layer's
    int end_of_main;
    int image_stride, line_stride, pixel_stride;  // from one result to the next
};

struct Arguments {
    Epilogue epilogue;
    Input<Stored> x;
    Input<Element> weights;
    Output<Sum> partial_sums;
    Output<int> arrivals;
    int pixels, filters, depth;  // of one group
    int x_pitch, weights_pitch;
    int bundle_shift;  // if DIRECT: each 2^bundle_shift filters are interleaved, a chunk at a time
    int x_group_pitch, weights_group_pitch, y_group_pitch;
    int splits, steps_per_split, last_block;
    Divisor filter_tiles, pixel_tiles;
    // Unused if POINTWISE, but for the output's size if PHASED.
    int height, width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
    Divisor output_height, output_width, channels, kernel_width;
    // If POINTWISE, the later groups may have an input of their own, which lies as x does.
    Input<Stored> other_x;
    int first_other_group;
    // Unused unless PHASED.
    int phases_down, kept_top, kept_left, kept_height, kept_width;
    Divisor phases_across, phase_filters;
    Prologue prologue;
    Shortcut shortcut;
};

constexpr int TILE_DEPTH = TILE_CHUNKS * TERMS, JOINED = OUTPUT_VECTOR > RUN ? OUTPUT_VECTOR / RUN : 1;

using Stage = TileStage<TILE_PIXELS, DIRECT ? 0 : TILE_FILTERS, TILE_CHUNKS>;
template <template <int, int> class Products>
using Accumulator = TileSums<TILE_PIXELS, TILE_FILTERS, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, DEPTH_WAVES, Products>;

union Shared {
    Stage stages[STAGES];
    Accumulator<PlainProducts>::WaveSums wave_sums;
    int is_last;
};

// The block's tile, and its share of the depth.
struct Job {
    int group, pixel, filter, first_depth, depth, steps;

    DEVICE explicit Job(const Arguments& a) {
        // Filter tiles vary fastest, so that blocks which read the same pixels run together.
        const auto [rest, filter_tile] = divide(block_in_order(a.last_block), a.filter_tiles);
        const auto [own_group, pixel_tile] = divide(rest, a.pixel_tiles);
        group = own_group;
        pixel = pixel_tile * TILE_PIXELS;
        filter = filter_tile * TILE_FILTERS;
        first_depth = blockIdx.y * a.steps_per_split * TILE_DEPTH;
        depth = lesser<unsigned>(1u * a.steps_per_split * TILE_DEPTH, a.depth - first_depth);
        steps = (depth + TILE_DEPTH - 1u) / TILE_DEPTH;
    }
    DEVICE Job between(int start, int end) const {
        Job part = *this;
        part.first_depth = start, part.depth = end - start, part.steps = (part.depth + TILE_DEPTH - 1u) / TILE_DEPTH;
        return part;
    }
};

// A place along the depth, as one in the window. It moves by adding.
struct Tap {
    unsigned channel, across, down;
    int offset;  // in x, from the window's corner

    DEVICE Tap() {}
    DEVICE Tap(const Arguments& a, int depth) {
        const auto [tap, own_channel] = divide(depth, a.channels);
        const auto [tap_y, tap_x] = divide(tap, a.kernel_width);
        channel = own_channel;
        across = tap_x * a.dilation_x;
        down = tap_y * a.dilation_y;
        offset = (down * a.width + across) * a.x_pitch + channel;
    }
    DEVICE void advance(const Arguments& a, int distance) {
        const Tap step(a, distance);
        const unsigned channels = a.channels.value, line = 1u * a.kernel_width.value * a.dilation_x;
        const bool ends_pixel = channel >= channels - step.channel;
        channel += step.channel - (ends_pixel ? channels : 0);
        const unsigned sideways = step.across + (ends_pixel ? a.dilation_x : 0);
        const bool ends_line = across >= line - sideways;
        across += sideways - (ends_line ? line : 0);
        down += step.down + (ends_line ? a.dilation_y : 0);
        offset += step.offset + (ends_pixel ? 1u * a.dilation_x * a.x_pitch - channels : 0) +
                  (ends_line ? (1u * a.dilation_y * a.width - line) * a.x_pitch : 0);
    }
};

// Short steps are for layers with few weights, at whose lines in the second cache all blocks would queue.
using FilterLoader = Either<DIRECT, DirectLoader<TILE_FILTERS, TILE_CHUNKS, VECTOR>,
                            TileLoader<TILE_FILTERS, TILE_CHUNKS, VECTOR, TileCopy<Element, VECTOR, TILE_CHUNKS <= 4>>>;
static_assert(!DIRECT || (STAGES == 1 && PIXEL_WAVES * FILTER_WAVES == 1));

enum class Depth { MAIN_ONLY, SHORTCUT_ONLY, BOTH };

// Where a thread's rows come from. `Copy` takes pixels from the `Source` to the LDS.
template <class Source, class Copy, Depth PART> class Rows {
    static constexpr bool HAS_BOTH = PART == Depth::BOTH;
    using PixelLoader = TileLoader<TILE_PIXELS, TILE_CHUNKS, VECTOR, Copy>;
    static constexpr int PIXEL_ROWS = PixelLoader::OWN_ROWS, FILTER_ROWS = FilterLoader::OWN_ROWS;
    static constexpr int PIECES = PixelLoader::PIECES;
    const Arguments& a;
    const Source x;
    int pixel_start[PIXEL_ROWS], top[PIXEL_ROWS], left[PIXEL_ROWS], shortcut_start[PIXEL_ROWS], filter_start[FILTER_ROWS];
    unsigned depth, end;
    const int real_pixels;
    // If STEP_IN_ONE_TAP the whole block has the same, so AMD's scalar unit moves it.
    Tap tap;
    Preparation preparation;
    Gating<PIXEL_ROWS> gating;

    DEVICE int bundle_shift() const { return DIRECT ? a.bundle_shift : 0; }
    DEVICE bool is_in_depth(unsigned own) const { return (STEP_IN_ONE_TAP && PART == Depth::MAIN_ONLY ? depth : own) < end; }
    // The least tile also serves a single row, whose repeats would be a third of its loads.
    DEVICE bool is_worth_loading(int i) const {
        return COPIES_NEED_REGISTERS || TILE_PIXELS > MATRIX_PIXELS || PixelLoader::row(i) < real_pixels;
    }

public:
    struct Copies {
        PixelLoader pixels;
        FilterLoader filters;

        DEVICE void finish(Stage& stage) const {
            pixels.finish(stage.pixels());
            filters.finish(stage.filters());
        }
    };

    DEVICE Rows(const Arguments& a, const Source& x, const Job& job)
        : a(a), x(x), depth(job.first_depth), end(job.first_depth + job.depth), real_pixels(a.pixels - job.pixel) {
        UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) {
            int pixel = real_row(job.pixel + PixelLoader::row(i), a.pixels);
            const auto [line, across] = divide(pixel, a.output_width);
            const auto [image, down] = divide(line, a.output_height);
            gating.starts[i] = image * a.depth;
            shortcut_start[i] =
                image * a.shortcut.image_stride + down * a.shortcut.line_stride + across * a.shortcut.pixel_stride;
            if constexpr (!POINTWISE) {
                top[i] = down * a.stride_y - a.pad_top;
                left[i] = across * a.stride_x - a.pad_left;
                pixel = (image * a.height + top[i]) * a.width + left[i];
            }
            pixel_start[i] = job.group * a.x_group_pitch + pixel * a.x_pitch;
            if constexpr (STEP_IN_ONE_TAP) pixel_start[i] += PixelLoader::depth(0);
        }
        UNROLL for (int i = 0; i < FILTER_ROWS; ++i) {
            const int own = FilterLoader::row(i), dealt = Matrix::filter_in_row(own % MATRIX_FILTERS), in_run = dealt % RUN;
            const int joined = joined_run<JOINED>(own / MATRIX_FILTERS, dealt - in_run) + in_run;
            const int filter = real_row(job.filter + (JOINED > 1 ? joined : dealt_filter(own)), a.filters);
            const int rank = filter & ((1 << bundle_shift()) - 1);
            filter_start[i] = job.group * a.weights_group_pitch + (filter - rank) * a.weights_pitch + rank * TERMS;
        }
        if constexpr (!POINTWISE) tap = Tap(a, depth + (STEP_IN_ONE_TAP ? 0 : PixelLoader::depth(0)));
        if constexpr (HAS_PROLOGUE) preparation.start(a.prologue, depth + PixelLoader::depth(0), end);
        if constexpr (HAS_GATES) gating.start(a.prologue, depth + PixelLoader::depth(0), end);
    }

    // There is no padding, and what lies past the depth's end meets weights of zero.
    DEVICE void finish(const Copies& copies, Stage& stage) requires (HAS_PROLOGUE || HAS_GATES) {
        static_assert(POINTWISE || !(HAS_PROLOGUE || HAS_GATES));
        copies.pixels.finish(stage.pixels(), [&](Chunk chunk, int i) {
            return HAS_GATES ? gating(chunk, i) : preparation(a.prologue, chunk);
        });
        copies.filters.finish(stage.filters());
        if constexpr (HAS_GATES) gating.advance(a.prologue, TILE_DEPTH, end);
        else preparation.advance(a.prologue, TILE_DEPTH, end);
    }

    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        const bool in_shortcut = HAS_BOTH ? depth >= a.shortcut.start : PART == Depth::SHORTCUT_ONLY;
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
            const unsigned k = depth + PixelLoader::depth(piece);
            const bool in_depth = is_in_depth(k) && (!HAS_BOTH || in_shortcut || k < a.shortcut.end_of_main);
            UNROLL for (int i = 0; i < PIXEL_ROWS; ++i) {
                int start = pixel_start[i], offset = k;
                bool is_present = in_depth && is_worth_loading(i);
                if constexpr (!POINTWISE) {
                    offset = start + tap.offset;
                    start = 0;
                    is_present = inside(top[i] + tap.down, in_depth ? a.height : 0) & inside(left[i] + tap.across, a.width);
                }
                Source source = x;
                if constexpr (HAS_BOTH) source = in_shortcut ? a.shortcut.x : x;
                copies.pixels.start(stage.pixels(), i, piece, source, in_shortcut ? shortcut_start[i] : start,
                                    in_shortcut ? k - a.shortcut.start : offset, in_shortcut ? in_depth : is_present);
            }
            if constexpr (!POINTWISE) tap.advance(a, piece + 1 < PIECES ? VECTOR : TILE_DEPTH - piece * VECTOR);
        }
        UNROLL for (int piece = 0; piece < FilterLoader::PIECES; ++piece) {
            const unsigned k = depth + FilterLoader::depth(piece), within = piece * VECTOR % TERMS;
            const int offset = ((k - within) << bundle_shift()) + within;
            UNROLL for (int i = 0; i < FILTER_ROWS; ++i)
                copies.filters.start(stage.filters(), i, piece, a.weights, filter_start[i], offset, is_in_depth(k));
        }
        depth += TILE_DEPTH;
        return copies;
    }
};

// A place is readable even if it is not real.
struct Destination { Place place; bool is_real; };

DEVICE Destination place_of(const Arguments& a, const Job& job, int pixel, int filter, int ordinal = 0) {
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
    return {{pixel, job.group * a.y_group_pitch + filter, job.group * filters + filter, 0, ordinal}, is_real};
}

// Calls `visit(sums, place, is_real)` on each OUTPUT_VECTOR sums.
template <class Tile, class Visit> DEVICE void each_place(const Arguments& a, const Job& job, Tile& tile, Visit visit) {
    tile.template each_vector<OUTPUT_VECTOR, JOINED>(job.pixel, job.filter, [&](Sum* sums, int pixel, int filter, Slot slot) {
        const auto [place, is_real] = place_of(a, job, pixel, filter, slot.ordinal);
        visit(sums, place, is_real);
    });
}

// `meanwhile()` runs during the first load.
template <class Rows, class Tile, class Meanwhile>
DEVICE void multiply(Shared& shared, const Job& job, Rows& rows, Tile& tile, Meanwhile meanwhile) {
    if constexpr (READS_AHEAD) multiply_steps_ahead(shared.stages, job.steps, rows, tile, meanwhile);
    else multiply_steps(shared.stages, job.steps, rows, tile, meanwhile);
}
