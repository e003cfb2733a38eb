// One wave's product of 16 pixels by 32 filters, on each family's matrix hardware.
//
// Both operands lie in LDS as rows of 16-byte chunks, with the depth along the row. A dot product
// ignores the order of its terms, so each lane reads whole chunks whatever order the instruction
// documents. Filters are dealt to rows (`filter_in_row`) so that a lane's sums come out as runs of
// neighbouring filters of one pixel: the epilogue stores 16 bytes at a time, straight from registers.
//
// A lane reads its pixels from `pixel_row()` of a block, or of each half of it, so those rows may lie anywhere.
//
// Such runs can be the pixels of a second product (`as_pixels`), whose depth is the filters of the first.
// A lane has a part in LANE_PIXELS pixels, and shares them with the lanes that differ from it in PIXEL_LANES.
//
// Integers lie as float16 does, byte for byte. Filters are signed, and on AMD so are pixels.
#pragma once
#include "kernel.h"

constexpr int MATRIX_PIXELS = 16, MATRIX_FILTERS = 32;
constexpr int TERMS = 16 / sizeof(Element);  // of a chunk
constexpr int RUN = TERMS < 8 ? TERMS : 8;
constexpr int RUNS = MATRIX_PIXELS * MATRIX_FILTERS / WAVE_SIZE / RUN;

using Chunk = Words<16>;
using Sum = SumOf<Element>;
using Sums = Pack<Pack<Sum, RUN>, RUNS>;
using Runs = Pack<Chunk, RUNS>;  // Sums, as Elements

// Rows of chunks, shuffled so that one chunk of eight successive rows covers every bank once.
template <int CHUNKS> struct Swizzled {
    Chunk* chunks;

    // `first` is a constant multiple of 8, so it ends up in the instruction's offset.
    DEVICE Chunk& at(int first, int row, int chunk) const {
        constexpr int ROWS_PER_LINE = CHUNKS < 8 ? 8 / CHUNKS : 1;
        return (chunks + (row * CHUNKS + (chunk ^ (row % 8 / ROWS_PER_LINE))))[first * CHUNKS];
    }
};

// A plane for each chunk of the rows. Any row is then a constant away from any other.
template <int PLANE> struct Planes {
    Chunk* chunks;
    DEVICE Chunk& at(int first, int row, int chunk) const { return (chunks + (row + chunk * PLANE))[first]; }
};
// The size of a plane, such that the chunks of one row lie in different banks.
DEVICE constexpr int staggered(int rows, int chunks) { return rows + (chunks < 8 ? 8 / chunks : 1); }

template <int N> struct Fragment { Chunk chunks[N]; };

#if defined(MATRIX_WMMA_GFX11)
// A lane holds all 16 terms of a row; lanes 16-31 repeat 0-15.
struct Matrix {
    using Pixels = Fragment<2>;
    struct Filters { Pixels halves[2]; };
    static constexpr int LANE_PIXELS = 1, PIXEL_LANES = 16;

    static DEVICE int filter_in_row(int row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }
    static DEVICE int pixel_row() { return lane_index() % 16; }
    static DEVICE int pixel_of(int) { return pixel_row(); }
    static DEVICE int filter_of(int run) { return run * 16 + lane_index() / 16 * 8; }

    template <class Tile> static DEVICE Pixels load_pixels(Tile tile, int first, int chunk) {
        return {{tile.at(first, pixel_row(), chunk), tile.at(first, pixel_row(), chunk + 1)}};
    }
    template <class Tile> static DEVICE Filters load_filters(Tile tile, int first, int chunk) {
        return {{load_pixels(tile, first, chunk), load_pixels(tile, first + 16, chunk)}};
    }
    static DEVICE Pixels as_pixels(const Runs& runs, int chunk) {
        Pixels pixels;
        UNROLL for (int half = 0; half < 2; ++half)
            UNROLL for (int word = 0; word < 4; ++word)
                pixels.chunks[half][word] = read_lane(runs[chunk / 2][word], half * 16 + lane_index() % 16);
        return pixels;
    }
    static DEVICE auto add_products(Pixels filters, Pixels pixels, Native<float, 8> sums) {
        using Terms = Native<f16, 16>;
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Terms>(filters), bit_cast<Terms>(pixels), sums);
    }
    static DEVICE auto add_products(Pixels filters, Pixels pixels, Native<int, 8> sums) {
        using Terms = Native<int, 4>;
        UNROLL for (int i = 0; i < 2; ++i)
            sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
                true, bit_cast<Terms>(filters.chunks[i]), true, bit_cast<Terms>(pixels.chunks[i]), sums, false);
        return sums;
    }
    static DEVICE void multiply(Sums& sums, const Pixels& pixels, const Filters& filters) {
        UNROLL for (int run = 0; run < 2; ++run)
            sums[run] =
                bit_cast<Pack<Sum, 8>>(add_products(filters.halves[run], pixels, bit_cast<Native<Sum, 8>>(sums[run])));
    }
};

#elif defined(MATRIX_WMMA_GFX12)
// Each half of the wave holds half of a row's 16 terms.
struct Matrix {
    using Pixels = Chunk;
    using Filters = Fragment<2>;
    static constexpr int LANE_PIXELS = 1, PIXEL_LANES = 16;

    static DEVICE int filter_in_row(int row) { return row; }
    static DEVICE int pixel_row() { return lane_index() % 16; }
    static DEVICE int pixel_of(int) { return pixel_row(); }
    static DEVICE int filter_of(int run) { return run * 16 + lane_index() / 16 * 8; }

    template <class Tile> static DEVICE Pixels load_pixels(Tile tile, int first, int chunk) {
        return tile.at(first, pixel_row(), chunk + lane_index() / 16);
    }
    template <class Tile> static DEVICE Filters load_filters(Tile tile, int first, int chunk) {
        return {{load_pixels(tile, first, chunk), load_pixels(tile, first + 16, chunk)}};
    }
    static DEVICE Pixels as_pixels(const Runs& runs, int chunk) { return runs[chunk / 2]; }
    static DEVICE auto add_products(Chunk filters, Chunk pixels, Native<float, 8> sums) {
        using Terms = Native<f16, 8>;
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Terms>(filters), bit_cast<Terms>(pixels), sums);
    }
    static DEVICE auto add_products(Chunk filters, Chunk pixels, Native<int, 8> sums) {
        using Terms = Pack<Native<int, 2>, 2>;
        UNROLL for (int i = 0; i < 2; ++i)
            sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(
                true, bit_cast<Terms>(filters)[i], true, bit_cast<Terms>(pixels)[i], sums, false);
        return sums;
    }
    static DEVICE void multiply(Sums& sums, const Pixels& pixels, const Filters& filters) {
        UNROLL for (int run = 0; run < 2; ++run)
            sums[run] =
                bit_cast<Pack<Sum, 8>>(add_products(filters.chunks[run], pixels, bit_cast<Native<Sum, 8>>(sums[run])));
    }
};

#elif defined(MATRIX_MFMA)
// Each quarter of the wave holds a quarter of a row's terms. A chunk feeds two instructions or four.
struct Matrix {
    using Pixels = Chunk;
    using Filters = Fragment<2>;
    static constexpr int LANE_PIXELS = 1, PIXEL_LANES = 48;

    static DEVICE int filter_in_row(int row) { return RUNS == 2 ? row : row % 16 / 4 * 8 + row / 16 * 4 + row % 4; }
    static DEVICE int pixel_row() { return lane_index() % 16; }
    static DEVICE int pixel_of(int) { return pixel_row(); }
    static DEVICE int filter_of(int run) { return run * 16 + lane_index() / 16 * RUN; }

    template <class Tile> static DEVICE Pixels load_pixels(Tile tile, int first, int chunk) {
        return tile.at(first, pixel_row(), chunk + lane_index() / 16);
    }
    template <class Tile> static DEVICE Filters load_filters(Tile tile, int first, int chunk) {
        return {{load_pixels(tile, first, chunk), load_pixels(tile, first + 16, chunk)}};
    }
    static DEVICE Pixels as_pixels(const Runs& runs, int chunk) { return runs[chunk / 4]; }

    using Floats = Native<float, 4>;
    using Integers = Native<int, 4>;
    static DEVICE Floats add_products(Native<f16, 4> filters, Native<f16, 4> pixels, Floats sums) {
        return __builtin_amdgcn_mfma_f32_16x16x16f16(filters, pixels, sums, 0, 0, 0);
    }
    static DEVICE Floats add_products(float filters, float pixels, Floats sums) {
        return __builtin_amdgcn_mfma_f32_16x16x4f32(filters, pixels, sums, 0, 0, 0);
    }
    // CDNA 3 dropped the first for the second, which is twice as deep.
    static DEVICE Integers add_products(int filters, int pixels, Integers sums) {
        return __builtin_amdgcn_mfma_i32_16x16x16i8(filters, pixels, sums, 0, 0, 0);
    }
    static DEVICE Integers add_products(long filters, long pixels, Integers sums) {
        return __builtin_amdgcn_mfma_i32_16x16x32_i8(filters, pixels, sums, 0, 0, 0);
    }

    static DEVICE void multiply(Sums& sums, const Pixels& pixels, const Filters& filters) {
        using Bytes = Either<HAS_DEEP_MFMA, long, int>;
        using Operand = Either<SAME<Sum, int>, Bytes, Either<SAME<Element, f16>, Native<f16, 4>, float>>;
        constexpr int PARTS = 16 / sizeof(Operand);
        using Parts = Pack<Operand, PARTS>;
        auto halves = bit_cast<Pack<Native<Sum, 4>, 2>>(sums);
        UNROLL for (int part = 0; part < PARTS; ++part)
            UNROLL for (int half = 0; half < 2; ++half)
                halves[half] =
                    add_products(bit_cast<Parts>(filters.chunks[half])[part], bit_cast<Parts>(pixels)[part], halves[half]);
        sums = bit_cast<Sums>(halves);
    }
};

#elif defined(MATRIX_MMA)
// Four instructions of 8 filters each; a lane gets two filters of two pixels from each.
struct Matrix {
    using Pixels = Chunk;
    using Filters = Fragment<2>;
    static constexpr int LANE_PIXELS = 2, PIXEL_LANES = 3;

    static DEVICE int filter_in_row(int row) { return row % 8 / 2 * 8 + row / 8 * 2 + row % 2; }
    static DEVICE int pixel_row() { return lane_index() % 16; }
    static DEVICE int pixel_of(int run) { return run * 8 + lane_index() / 4; }
    static DEVICE int filter_of(int) { return lane_index() % 4 * 8; }

    template <class Tile> static DEVICE Pixels load_pixels(Tile tile, int first, int chunk) {
        return ldmatrix_x4(&tile.at(first, pixel_row(), chunk + lane_index() / 16));
    }
    template <class Tile> static DEVICE Filters load_filters(Tile tile, int first, int chunk) {
        const int row = lane_index() / 16 * 8 + lane_index() % 8, own = chunk + lane_index() / 8 % 2;
        return {{ldmatrix_x4(&tile.at(first, row, own)), ldmatrix_x4(&tile.at(first + 16, row, own))}};
    }
    // Its terms come in the order of `filter_in_row`.
    static DEVICE Pixels as_pixels(const Runs& runs, int chunk) {
        return {{runs[0][chunk], runs[1][chunk], runs[0][chunk + 1], runs[1][chunk + 1]}};
    }
    // From a tile with the depth down its rows. These filters are not dealt, so their sums need `redealt`.
    template <class Tile> static DEVICE Filters load_filters_across(Tile tile, int first, int chunk) {
        const int row = lane_index() % 16, own = chunk + lane_index() / 16;
        return {{ldmatrix_x4_trans(&tile.at(first, row, own)), ldmatrix_x4_trans(&tile.at(first, row, own + 2))}};
    }
    // Word w of lane l becomes word l of lane w, among each four lanes.
    template <int BIT = 2> static DEVICE Chunk redealt(Chunk run) {
        const bool is_upper = lane_index() & BIT;
        UNROLL for (int low = 0; low < 4; ++low) {
            if (low & BIT) continue;
            const unsigned taken = swap_lanes<BIT>(is_upper ? run[low] : run[low + BIT]);
            run[low] = is_upper ? taken : run[low];
            run[low + BIT] = is_upper ? run[low + BIT] : taken;
        }
        if constexpr (BIT == 2) run = redealt<1>(run);
        return run;
    }
    static DEVICE auto add_products(Chunk pixels, Words<8> filters, Pack<float, 4> sums) {
        return mma_m16n8k16(pixels, filters, sums);
    }
    static DEVICE auto add_products(Chunk pixels, Words<8> filters, Pack<int, 4> sums) {
        return mma_m16n8k32<SAME<Element, signed char>>(pixels, filters, sums);
    }
    static DEVICE void multiply(Sums& sums, const Pixels& pixels, const Filters& filters) {
        UNROLL for (int i = 0; i < 8; i += 2) {
            const Chunk& words = filters.chunks[i / 4];
            const Pack<Sum, 4> own = {{sums[0][i], sums[0][i + 1], sums[1][i], sums[1][i + 1]}};
            const auto result = add_products(pixels, {{words[i % 4], words[i % 4 + 1]}}, own);
            UNROLL for (int r = 0; r < 4; ++r) sums[r / 2][i + r % 2] = result[r];
        }
    }
};

#else
// No matrix instruction: a lane multiplies its own pixels by its own 8 filters.
struct Matrix {
    static constexpr int LANE_PIXELS = 64 / WAVE_SIZE, PIXEL_LANES = 18, PIXEL_RUNS = 8 / RUN;
    using Pixels = Fragment<LANE_PIXELS>;
    using Filters = Fragment<8>;

    // Lanes i and i^1 read the same filters, i and i^2 the same pixels: LDS serves such pairs at once.
    static DEVICE int pixel_row() { return lane_index() % 2 + lane_index() / 4 % 4 * 2 + lane_index() / 32 * 8; }
    static DEVICE int lane_filter() { return lane_index() / 2 % 2 + lane_index() / 16 % 2 * 2; }

    static DEVICE int filter_in_row(int row) { return row / (4 * RUN) * 4 * RUN + row % 4 * RUN + row / 4 % RUN; }
    static DEVICE int pixel_of(int run) { return run / PIXEL_RUNS * 8 + pixel_row(); }
    static DEVICE int filter_of(int run) { return (run % PIXEL_RUNS * 4 + lane_filter()) * RUN; }

    template <class Tile> static DEVICE Pixels load_pixels(Tile tile, int first, int chunk) {
        Pixels pixels;
        UNROLL for (int i = 0; i < LANE_PIXELS; ++i) pixels.chunks[i] = tile.at(first + i * 8, pixel_row(), chunk);
        return pixels;
    }
    template <class Tile> static DEVICE Filters load_filters(Tile tile, int first, int chunk) {
        Filters filters;
        UNROLL for (int j = 0; j < 8; ++j)
            filters.chunks[j] = tile.at(first + j / 2 * 8, j % 2 * 4 + lane_filter(), chunk);
        return filters;
    }
    static DEVICE Pixels as_pixels(const Runs& runs, int chunk) {
        const int holder = (lane_index() & ~PIXEL_LANES) + chunk % 2 * 2 + chunk / 2 % 2 * 16;
        Pixels pixels;
        UNROLL for (int i = 0; i < LANE_PIXELS; ++i)
            UNROLL for (int word = 0; word < 4; ++word)
                pixels.chunks[i][word] = read_lane(runs[i * PIXEL_RUNS + chunk / 4][word], holder);
        return pixels;
    }
    static DEVICE float add_products(float sum, unsigned pixel, unsigned filter) {
#if defined(MATRIX_DOT2)
        return __builtin_amdgcn_fdot2(bit_cast<Native<f16, 2>>(pixel), bit_cast<Native<f16, 2>>(filter), sum, false);
#else
        using Terms = Pack<Element, 4 / sizeof(Element)>;
        const auto x = convert<float>(bit_cast<Terms>(pixel)), w = convert<float>(bit_cast<Terms>(filter));
        UNROLL for (int k = 0; k < TERMS / 4; ++k) sum += x[k] * w[k];
        return sum;
#endif
    }
    static DEVICE int add_products(int sum, unsigned pixel, unsigned filter) {
#if defined(MATRIX_DOT2)
        return __builtin_amdgcn_sdot4(pixel, filter, sum, false);
#else
        return add_byte_products<!SAME<Element, unsigned char>>(sum, pixel, filter);
#endif
    }
    static DEVICE void multiply(Sums& sums, const Pixels& pixels, const Filters& filters) {
        UNROLL for (int word = 0; word < 4; ++word)
            UNROLL for (int i = 0; i < LANE_PIXELS; ++i)
                UNROLL for (int j = 0; j < 8; ++j) {
                    Sum& sum = sums[i * PIXEL_RUNS + j / RUN][j % RUN];
                    const int own = FMAS_ISSUE_IN_PAIRS ? word ^ j % 2 : word;
                    sum = add_products(sum, pixels.chunks[i][own], filters.chunks[j][own]);
                }
    }
};
#endif
