// The operands of halo.h, on their way to the LDS.
//
// A tile is some lines of results, which may run on from one image into the next. Its halo is the inputs under them,
// padding included, as lines of cells. Under a stride, a line's cells are sorted by phase, so that neighbouring
// results read neighbouring cells. Each chunk of the cells has a plane to itself, so a tap is a constant away.
//
// A PICTURE has four channels at most, and any layout. There a cell is one chunk of whole pixels, a tap is a line of
// the window, and the depth runs along it through the cells that follow.
#pragma once
#include "block_gemm.h"
#include "means.h"
#include "prologue.h"

struct Arguments {
    Epilogue epilogue;
    Input<Stored> x;
    Input<Element> weights;
    Output<Sum> partial_sums;
    Output<int> arrivals;
    int channels, height, width, pad_top, pad_left;
    int image_stride, line_stride, pixel_stride, channel_stride;
    int filters, group_depth;  // the second is of one tap
    int filter_pitch, tap_pitch, step_pitch;
    int splits, steps_per_split, last_block;
    // Tiles lie in strips, of one image each or of all, and advance by less than their size under a pool.
    int strip_lines, tile_lines, advance_down, advance_across, output_width;
    Divisor filter_tiles, tiles_across, tiles_down, tile_width, output_height, group_filters;
    Divisor padded_height, line_cells, phase_cells;
    Prologue prologue;
    Means means;
    // Unused unless POOLS.
    int pool_top, pool_left, pooled_height, pooled_width, pooled_lines;
    Divisor pooled_columns;  // of a tile, as the lines are
};

constexpr int STEP_DEPTH = TILE_CHUNKS * TERMS, TAPS = KERNEL_HEIGHT * (PICTURE ? 1 : KERNEL_WIDTH);
// In a picture, each cell starts CELL_STEP pixels after the one before, so SHARERS hold each pixel.
constexpr int CHUNK_PIXELS = TERMS / 4, CELL_STEP = STRIDE_X < CHUNK_PIXELS ? STRIDE_X : CHUNK_PIXELS;
constexpr int SHARERS = CHUNK_PIXELS / CELL_STEP;
using Halo = Planes<PICTURE ? SHARERS : staggered(CELLS, TILE_CHUNKS)>;

struct Stage {
    Chunk filters[TAPS * TILE_FILTERS * TILE_CHUNKS];
    Chunk halo[PICTURE ? CELLS : TILE_CHUNKS * staggered(CELLS, TILE_CHUNKS)];
};

// The block's tile, and the channels that its filters read.
struct Job {
    int strip, down, across, filter_tile, filter;
    int top, left, line, lines;  // of the results; `top` is in the strip, and `line` in all images
    int first_row, channel, end_channel, steps;

    DEVICE explicit Job(const Arguments& a) {
        const auto [tile, own_filter_tile] = divide(block_in_order(a.last_block), a.filter_tiles);
        const auto [band, own_across] = divide(tile, a.tiles_across);
        const auto [own_strip, own_down] = divide(band, a.tiles_down);
        strip = own_strip, down = own_down, across = own_across, filter_tile = own_filter_tile;
        top = greater(down * a.advance_down - a.pool_top, 0);
        left = greater(across * a.advance_across - a.pool_left, 0);
        line = strip * a.strip_lines + top;
        lines = lesser(a.tile_lines, a.strip_lines - top);
        first_row = row_under(a, line);
        filter = filter_tile * TILE_FILTERS;
        channel = group_start(a, filter) / TERMS * TERMS + blockIdx.y * a.steps_per_split * STEP_DEPTH;
        end_channel = group_start(a, lesser(filter + TILE_FILTERS, a.filters) - 1) + a.group_depth;
        end_channel = lesser(end_channel, channel + a.steps_per_split * STEP_DEPTH);
        steps = (end_channel - channel + STEP_DEPTH - 1u) / STEP_DEPTH;
    }

    static DEVICE int group_start(const Arguments& a, int filter) {
        return IS_GROUPED ? divide(filter, a.group_filters).quotient * a.group_depth : 0;
    }
    // Among those of all images, each with its padding.
    static DEVICE int row_under(const Arguments& a, int line) {
        const auto [image, y] = divide(line, a.output_height);
        return image * a.padded_height.value + y * STRIDE_Y;
    }

    // A result that is not real stands for the tile's first.
    struct Result { int line, column; bool is_real; };
    DEVICE Result result(const Arguments& a, int pixel) const {
        const auto [y, x] = divide(pixel, a.tile_width);
        const bool is_real = (y < lines) & (left + x < a.output_width);
        return {line + (is_real ? y : 0), left + (is_real ? x : 0), is_real};
    }
    DEVICE int cell_under(const Arguments& a, int pixel) const {
        const Result own = result(a, pixel);
        return (row_under(a, own.line) - first_row) * a.line_cells.value +
               (own.column - left) * (PICTURE ? STRIDE_X / CELL_STEP : 1);
    }

    struct Source { int start, x; bool has_line; };
    DEVICE Source source_of(const Arguments& a, int cell) const {
        const auto [row, place] = divide(cell, a.line_cells);
        const auto [image, padded_y] = divide(first_row + row, a.padded_height);
        int x = place * (PICTURE ? CELL_STEP : 1);
        if constexpr (!PICTURE && STRIDE_X > 1) {
            const auto [phase, rank] = divide(place, a.phase_cells);
            x = rank * STRIDE_X + phase;
        }
        x += left * STRIDE_X - a.pad_left;
        const int y = padded_y - a.pad_top;
        const int last_row = row_under(a, line + lines - 1) + (KERNEL_HEIGHT - 1) * DILATION_Y;
        return {image * a.image_stride + y * a.line_stride + x * a.pixel_stride, x,
                inside(y, a.height) && first_row + row <= last_row};
    }
};

// Every tap of the tile's filters, for one step. Where a filter's group does not reach, they are zeros.
class FilterRows {
    using Loader = TileLoader<TAPS * TILE_FILTERS, TILE_CHUNKS, WEIGHT_VECTOR>;
    static constexpr int OWN = greater(TILE_FILTERS / Loader::ROW_STEP, 1);
    static_assert(TILE_FILTERS % Loader::ROW_STEP == 0 || Loader::ROW_STEP % TILE_FILTERS == 0);
    int starts[OWN], depths[OWN];  // the second is within the group

public:
    using Copies = Loader;

    DEVICE FilterRows(const Arguments& a, const Job& job) {
        UNROLL for (int i = 0; i < OWN; ++i) {
            const int filter = real_row(job.filter + dealt_filter(Loader::row(i) % TILE_FILTERS), a.filters);
            const int before = job.channel - Job::group_start(a, filter);
            depths[i] = before + Loader::depth(0);
            starts[i] = filter * a.filter_pitch + Loader::row(i) / TILE_FILTERS * a.tap_pitch + Loader::depth(0) +
                        (IS_GROUPED ? before : blockIdx.y * a.steps_per_split * a.step_pitch);
        }
    }
    DEVICE Loader load_next(const Arguments& a, Stage& stage, bool is_wanted) {
        Loader copies;
        const int depth = is_wanted ? a.group_depth : 0;
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i)
            UNROLL for (int piece = 0; piece < Loader::PIECES; ++piece) {
                const int offset = i * Loader::ROW_STEP / TILE_FILTERS * a.tap_pitch + piece * WEIGHT_VECTOR;
                const bool is_present = inside(depths[i % OWN] + piece * WEIGHT_VECTOR, depth);
                copies.start({stage.filters}, i, piece, a.weights, 0, starts[i % OWN] + offset, is_present);
            }
        UNROLL for (int i = 0; i < OWN; ++i) starts[i] += a.step_pitch, depths[i] += STEP_DEPTH;
        return copies;
    }
};

// What `multiply_steps` loads from.
class HaloRows {
    using Loader = TileLoader<CELLS, TILE_CHUNKS, TERMS, InputCopy<TERMS, true, true>, Halo>;
    const Arguments& a;
    const LayerInput x;
    FilterRows filters;
    Preparation preparation;
    int starts[Loader::OWN_ROWS];  // negative in the padding
    int channel, end_channel;

public:
    struct Copies {
        Loader halo;
        FilterRows::Copies filters;
    };

    DEVICE HaloRows(const Arguments& a, const Job& job)
        : a(a), x(input_of(a.x, a.epilogue)), filters(a, job), channel(job.channel), end_channel(job.end_channel) {
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i) {
            const auto source = job.source_of(a, Loader::row(i));
            starts[i] = source.has_line & inside(source.x, a.width) ? source.start : -1;
        }
        if constexpr (HAS_PROLOGUE) preparation.start(a.prologue, channel + Loader::depth(0), a.channels);
    }
    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        const int own = channel + Loader::depth(0);
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i)
            copies.halo.start({stage.halo}, i, 0, x, 0, starts[i] + own, (starts[i] >= 0) & (own < end_channel));
        copies.filters = filters.load_next(a, stage, channel < end_channel);
        channel += STEP_DEPTH;
        return copies;
    }
    DEVICE void finish(const Copies& copies, Stage& stage) {
        if constexpr (HAS_PROLOGUE) {
            copies.halo.finish({stage.halo}, [&](Chunk chunk, int i) {
                const Chunk changed = preparation(a.prologue, chunk);
                return starts[i] < 0 ? Chunk{} : changed;
            });
            preparation.advance(a.prologue, STEP_DEPTH, a.channels);
        } else {
            copies.halo.finish({stage.halo});
        }
        copies.filters.finish({stage.filters});
    }
};

// What `multiply_once` loads from, in a picture. A thread takes the first CELL_STEP pixels of a cell, for all that share them.
class PictureRows {
    static constexpr int OWN_CELLS = (CELLS + THREADS - 1) / THREADS;
    const Arguments& a;
    const Job& job;
    FilterRows filters;

public:
    struct Copies {
        LoadOrZero<Stored, 1> numbers[OWN_CELLS][CELL_STEP][PICTURE_CHANNELS];
        bool is_present[OWN_CELLS][CELL_STEP];
        FilterRows::Copies filters;
    };

    DEVICE PictureRows(const Arguments& a, const Job& job) : a(a), job(job), filters(a, job) {}

    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        copies.filters = filters.load_next(a, stage, true);
        UNROLL for (int i = 0; i < OWN_CELLS; ++i) {
            const auto source = job.source_of(a, i * THREADS + thread_index());
            UNROLL for (int pixel = 0; pixel < CELL_STEP; ++pixel) {
                const bool is_present = copies.is_present[i][pixel] = source.has_line & inside(source.x + pixel, a.width);
                const int first = source.start + pixel * a.pixel_stride;
                UNROLL for (int c = 0; c < PICTURE_CHANNELS; ++c)
                    copies.numbers[i][pixel][c].start(a.x, 0, first + c * a.channel_stride, is_present);
            }
        }
        return copies;
    }

    DEVICE void finish(const Copies& copies, Stage& stage) const {
        using Part = Words<sizeof(Chunk) / SHARERS>;
        const LayerInput x = input_of(a.x, a.epilogue);
        UNROLL for (int i = 0; i < OWN_CELLS; ++i) {
            Pack<Pack<Element, 4>, CELL_STEP> pixels;
            UNROLL for (int pixel = 0; pixel < CELL_STEP; ++pixel) {
                Pack<Stored, 4> stored{};
                UNROLL for (int c = 0; c < PICTURE_CHANNELS; ++c)
                    stored[c] = bit_cast<Stored>(copies.numbers[i][pixel][c].result());
                pixels[pixel] = pixel_of<PICTURE_CHANNELS>(stored, x, copies.is_present[i][pixel]);
            }
            const int own = i * THREADS + thread_index();
            UNROLL for (int back = 0; back < SHARERS; ++back)
                if (((i + 1) * THREADS <= CELLS || own < CELLS) && (i > 0 || own >= back))
                    reinterpret_cast<Part*>(&stage.halo[own - back])[back] = bit_cast<Part>(pixels);
        }
        copies.filters.finish({stage.filters});
    }
};
