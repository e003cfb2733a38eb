// As float_tiles.h, for 8-bit integers. The instructions know no zero point, so those come off afterwards:
//
//     sum (x - x_zero) (w - w_zero)  =  sum x w  -  x_zero sum w  -  w_zero sum (x - x_zero)
//
// Padding is x_zero, and so adds nothing. The sums of constant weights come from the host.
#pragma once
#include "block_gemm.h"
#include "integers.h"

// An unsigned byte becomes a signed one that is less by 128 if its top bit is flipped.
constexpr int X_SHIFT = SAME<Level, Element> ? 0 : 128, WEIGHT_SHIFT = SAME<Weight, signed char> ? 0 : 128;
constexpr bool SUMS_PIXELS = HAS_WEIGHT_ZEROS || WEIGHT_SHIFT, SUMS_FILTERS = !WEIGHTS_ARE_SUMMED;

DEVICE unsigned in_each_byte(unsigned char byte) { return byte * 0x01010101u; }

template <class Bytes> DEVICE Bytes flipped(Bytes bytes, unsigned bits) {
    using Word = Either<(sizeof bytes < 4), unsigned char, unsigned>;
    auto words = bit_cast<Pack<Word, sizeof bytes / sizeof(Word)>>(bytes);
    UNROLL for (Word& word : words.items) word ^= bits;
    return bit_cast<Bytes>(words);
}

// These two are as TileCopy, from x to Elements. What is absent is loaded as 0, and must become x_zero.
template <int N, bool IS_PADDED, bool READ_AGAIN> class LevelCopy {
    // Past the depth's end the weights are 0, so there x need not be x_zero if only its products count.
    static constexpr bool FILLS = IS_PADDED || SUMS_PIXELS;
    StoredLoad<N> load;
    unsigned flip;

public:
    DEVICE void start(void* destination, const Levels& source, int start, int offset, bool is_present) {
        if constexpr (COPIES_NEED_REGISTERS) {
            load.start(source.x, start, offset, is_present);
            flip = is_present || !FILLS ? in_each_byte(X_SHIFT) : in_each_byte(source.zero - X_SHIFT);
        } else if (is_present || !FILLS) {
            TileCopy<Stored, N, READ_AGAIN>().start(destination, source.x, start, offset, is_present);
        } else {
            *static_cast<Words<N>*>(destination) = flipped(Words<N>{}, in_each_byte(source.zero));
        }
    }
    DEVICE void finish(void* destination) const {
        if constexpr (COPIES_NEED_REGISTERS)
            *static_cast<Words<N>*>(destination) = flipped(bit_cast<Words<N>>(load.result()), flip);
    }
};

template <int N> class QuantizingCopy {
    StoredLoad<N> load;
    Quantizer quantizer;

    DEVICE void store(void* destination) const {
        const auto floats = load.result();
        Pack<Rounded<Level>, N> levels;
        UNROLL for (int i = 0; i < N; ++i) levels[i] = quantizer(floats[i]);
        *static_cast<Words<N>*>(destination) = flipped(bit_cast<Words<N>>(settled(levels)), in_each_byte(X_SHIFT));
    }

public:
    DEVICE void start(void* destination, const Levels& source, int start, int offset, bool is_present) {
        load.start(source.x, start, offset, is_present);
        quantizer = source.quantizer;
        if constexpr (!COPIES_NEED_REGISTERS) store(destination);
    }
    DEVICE void finish(void* destination) const {
        if constexpr (COPIES_NEED_REGISTERS) store(destination);
    }
};

template <int N, bool IS_PADDED, bool READ_AGAIN>
using InputCopy = Either<QUANTIZES_INPUT, QuantizingCopy<N>, LevelCopy<N, IS_PADDED, READ_AGAIN>>;
using LayerInput = Levels;
DEVICE Levels input_of(Input<Stored> x, const Epilogue& e) { return {x, e}; }

// To the first sum of each pixel at least.
DEVICE void add_terms(Sums& sums, const Matrix::Pixels& pixels) {
#if MATRIX_CHUNKS == 1
    UNROLL for (int i = 0; i < Matrix::LANE_PIXELS; ++i)
        UNROLL for (int word = 0; word < 4; ++word)
            sums[i][0] = Matrix::add_products(sums[i][0], pixels.chunks[i][word], in_each_byte(1));
#else
    Matrix::multiply(sums, pixels, flipped(Matrix::Filters{}, in_each_byte(1)));
#endif
}

// Products with ones give the sums of pixels and of filters, in the lanes that need them.
template <int PIXEL_BLOCKS, int FILTER_BLOCKS> struct WithOnes {
    Sums of_pixels[PIXEL_BLOCKS] = {}, of_filters[FILTER_BLOCKS] = {};

    DEVICE void add(Sums& sums, int i, int j, const Matrix::Pixels& pixels, const Matrix::Filters& stored) {
        const auto filters = flipped(stored, in_each_byte(WEIGHT_SHIFT));
        Matrix::multiply(sums, pixels, filters);
        if (SUMS_PIXELS && j == 0) add_terms(of_pixels[i], pixels);
        if (SUMS_FILTERS && i == 0) Matrix::multiply(of_filters[j], flipped(Matrix::Pixels{}, in_each_byte(1)), filters);
    }
    // All of a pixel's are equal. Products that give none of those read are never issued.
    DEVICE int of_pixel(Slot slot) const { return of_pixels[slot.i][Matrix::LANE_PIXELS == 1 ? 0 : slot.n / RUN][0]; }
    DEVICE int of_filter(Slot slot, int n) const { return of_filters[slot.j][slot.n / RUN][slot.n % RUN + n]; }
};

template <int PIXEL_BLOCKS, int FILTER_BLOCKS> using LayerProducts =
    Either<SUMS_PIXELS || SUMS_FILTERS, WithOnes<PIXEL_BLOCKS, FILTER_BLOCKS>, PlainProducts<PIXEL_BLOCKS, FILTER_BLOCKS>>;

// Each wave does so for the `terms` that it has summed. `channel_of` a filter in the tile is one that can be read.
template <int N, int JOINED = 1, class Tile, class ChannelOf>
DEVICE void subtract_zeros(const Epilogue& e, Tile& tile, int terms, ChannelOf channel_of) {
    if constexpr (SUMS_PIXELS || SUMS_FILTERS) {
        const int x_zero = x_zero_of(e) - X_SHIFT;
        const int padding = tile.is_owner() && blockIdx.y == 0 ? e.padding * x_zero_of(e) : 0;
        tile.template each_vector<N, JOINED>(0, 0, [&](int* sums, int, int filter, Slot slot) {
            Pack<Weight, N> zeros{};
            if constexpr (HAS_WEIGHT_ZEROS) zeros = e.weight_zeros.load<N>(channel_of(filter));
            const int centred = tile.of_pixel(slot) - terms * x_zero;
            UNROLL for (int n = 0; n < N; ++n) {
                if constexpr (SUMS_PIXELS) sums[n] -= zeros[n] * (centred + padding) - WEIGHT_SHIFT * centred;
                if constexpr (SUMS_FILTERS) sums[n] -= x_zero * tile.of_filter(slot, n);
            }
        });
    }
}

// With what x's zero point adds to the sums, if the host has not seen to that.
template <int N> DEVICE Pack<int, N> bias_of(const Epilogue& e, Input<Element>, int channel, bool is_wanted = true) {
    Pack<int, N> first{};
    if (e.bias && is_wanted) first = e.bias.load<N>(channel);
    if (e.weight_sums && is_wanted) {
        const auto totals = e.weight_sums.load<N>(channel);
        UNROLL for (int n = 0; n < N; ++n) first[n] += totals[n] * (X_SHIFT - x_zero_of(e));
    }
    return first;
}
template <int N, class EachPlace> DEVICE void seed_with_z(const Epilogue&, EachPlace) {}

template <int CHANNELS> DEVICE Pack<Element, 4> pixel_of(const Pack<Stored, 4>& stored, const Levels& x, bool is_present) {
    unsigned word;
    if constexpr (QUANTIZES_INPUT) {
        Pack<Rounded<Level>, 4> levels;
        UNROLL for (int c = 0; c < 4; ++c) levels[c] = c < CHANNELS ? x.quantizer(stored[c]) : round_to<Level>(0.0f, -0.0f);
        word = bit_cast<unsigned>(settled(levels));
    } else {
        word = is_present ? bit_cast<Pack<unsigned, sizeof(Stored)>>(stored)[0] : in_each_byte(x.zero);
    }
    return bit_cast<Pack<Element, 4>>(word ^ in_each_byte(X_SHIFT));
}

// The Cell of a level is float16, less the reader's zero point. That is exact, padding is then 0, and FMAs and
// packed maxima are twice as quick as their integer kin.
template <class T, int N> DEVICE Pack<Cell, N> as_cells(const Pack<T, N>& results, int zero) {
    if constexpr (SAME<T, Cell>) {
        return results;
    } else {
        Pack<float, N> centred;
        UNROLL for (int i = 0; i < N; ++i) centred[i] = level_less(results[i], zero);
        return convert<Cell>(centred);
    }
}
DEVICE int zero_of(const Epilogue& e) { return e.known_x_zero; }

template <class T, int N> DEVICE Words<N> as_terms(const Pack<T, N>& levels) {
    return flipped(bit_cast<Words<N>>(convert<Level>(settled(levels))), in_each_byte(X_SHIFT));
}
template <int N> DEVICE Words<N> padding_of(const Epilogue& e) { return flipped(Words<N>{}, in_each_byte(zero_of(e) - X_SHIFT)); }

template <int N> class TapCentring {
    LoadOrZero<Weight, N> zeros;

public:
    DEVICE void start(const Epilogue& e, int channel, bool is_present) {
        if constexpr (HAS_WEIGHT_ZEROS) zeros.start(e.weight_zeros, 0, channel, is_present);
    }
    DEVICE Pack<float, N> operator()(Words<N> words) const {
        Pack<Weight, N> own{};
        if constexpr (HAS_WEIGHT_ZEROS) own = bit_cast<Pack<Weight, N>>(zeros.result());
        Pack<float, N> taps;
        UNROLL for (int i = 0; i < N; ++i) taps[i] = float_of(bit_cast<Pack<Weight, N>>(words)[i] - own[i]);
        return taps;
    }
};

using Bias = int;
// 49 products of levels stay under 2^22, so on top of ROUNDER their sum is in the low bits. The bias may not fit there.
DEVICE float first_sum(int) { return ROUNDER; }
DEVICE int last_sum(float sum, int bias) { return bit_cast<unsigned>(sum) + (bias - bit_cast<unsigned>(ROUNDER)); }
