// The implicit GEMM, on 8-bit integers. The instructions know no zero point, so those come off afterwards:
//
//     sum (x - x_zero) (w - w_zero)  =  sum x w  -  x_zero sum w  -  w_zero sum (x - x_zero)
//
// Padding is x_zero, and so adds nothing. The sums of constant weights come from the host.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
#include "generated.h"
#include "integers.h"
#include "gemm.h"

// An unsigned byte becomes a signed one that is less by 128 if its top bit is flipped.
constexpr int X_SHIFT = SAME<Level, Element> ? 0 : 128, WEIGHT_SHIFT = SAME<Weight, signed char> ? 0 : 128;
constexpr bool SUMS_PIXELS = HAS_WEIGHT_ZEROS || WEIGHT_SHIFT, SUMS_FILTERS = !WEIGHTS_ARE_SUMMED;
// Past the depth's end the weights are 0, so there x need not be x_zero if only its products count.
constexpr bool FILLS = !POINTWISE || SUMS_PIXELS;

DEVICE unsigned in_each_byte(unsigned char byte) { return byte * 0x01010101u; }

template <class Bytes> DEVICE Bytes flipped(Bytes bytes, unsigned bits) {
    using Word = Either<(sizeof bytes < 4), unsigned char, unsigned>;
    auto words = bit_cast<Pack<Word, sizeof bytes / sizeof(Word)>>(bytes);
    UNROLL for (Word& word : words.items) word ^= bits;
    return bit_cast<Bytes>(words);
}

// These two are as TileCopy, from x to Elements. What is absent is loaded as 0, and must become x_zero.
template <int N> class LevelCopy {
    StoredLoad<N> load;
    unsigned flip;

public:
    DEVICE void start(void* destination, const Levels& source, int start, int offset, bool is_present) {
        if constexpr (COPIES_NEED_REGISTERS) {
            load.start(source.x, start, offset, is_present);
            flip = is_present || !FILLS ? in_each_byte(X_SHIFT) : in_each_byte(source.zero - X_SHIFT);
        } else if (is_present || !FILLS) {
            TileCopy<Stored, N, !POINTWISE>().start(destination, source.x, start, offset, is_present);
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
        Rounded<Level> levels[N];
        UNROLL for (int i = 0; i < N; ++i) levels[i] = quantizer(floats[i]);
        *static_cast<Words<N>*>(destination) = flipped(bit_cast<Words<N>>(levels_of(levels)), in_each_byte(X_SHIFT));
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

// Each wave does so for its own share of the depth.
DEVICE void subtract_zeros(const Arguments& a, const Job& job, const Levels& x, Accumulator<WithOnes>& tile) {
    constexpr int N = OUTPUT_VECTOR / JOINED;
    const Epilogue& e = a.epilogue;
    const int x_zero = x.zero - X_SHIFT, terms = job.steps * (TILE_DEPTH / DEPTH_WAVES);
    const int padding = tile.is_owner() && blockIdx.y == 0 ? e.padding * x.zero : 0;
    tile.each_vector<N, JOINED>(job.pixel, job.filter, [&](int* sums, int, int filter, Slot slot) {
        Pack<Weight, N> zeros{};
        if constexpr (HAS_WEIGHT_ZEROS)
            zeros = e.weight_zeros.load<N>(job.group * a.filters + lesser(filter, a.filters - N));
        const int centred = tile.of_pixel(slot) - terms * x_zero;
        UNROLL for (int n = 0; n < N; ++n) {
            if constexpr (SUMS_PIXELS) sums[n] -= zeros[n] * (centred + padding) - WEIGHT_SHIFT * centred;
            if constexpr (SUMS_FILTERS) sums[n] -= x_zero * tile.of_filter(slot, n);
        }
    });
}
DEVICE void subtract_zeros(const Arguments&, const Job&, const Levels&, Accumulator<PlainProducts>&) {}

KERNEL integer_gemm(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const Epilogue& e = a.epilogue;
    const Job job(a);
    const Levels x(a.x, e);
    Rows<Levels, Either<QUANTIZES_INPUT, QuantizingCopy<VECTOR>, LevelCopy<VECTOR>>> rows(a, x, job);
    Either<SUMS_PIXELS || SUMS_FILTERS, Accumulator<WithOnes>, Accumulator<PlainProducts>> tile;
    Tail<OUTPUT_VECTOR, decltype(tile)::COUNT / OUTPUT_VECTOR> tail(e);
    const auto places = [&](auto visit) INLINED { each_place(a, job, tile, visit); };
    multiply(shared, job, rows, tile, [&]() INLINED {
        if (!tile.is_owner()) return;
        tail.load_early(places);
        if (e.bias && blockIdx.y == 0)
            places([&](int* sums, Place at, bool) { add_to(sums, e.bias.load<OUTPUT_VECTOR>(at.channel)); });
        if (e.weight_sums && blockIdx.y == 0)
            places([&](int* sums, Place at, bool) {
                const auto totals = e.weight_sums.load<OUTPUT_VECTOR>(at.channel);
                UNROLL for (int n = 0; n < OUTPUT_VECTOR; ++n) sums[n] += totals[n] * (X_SHIFT - x.zero);
            });
    });
    subtract_zeros(a, job, x, tile);
    tile.gather_waves(shared.wave_sums);
    if (!tile.gather_blocks(a, shared.is_last)) return;
    if (tile.is_owner()) tail.finish(places);
    if constexpr (FINDS_RANGE) tail.reach.report(e.range, shared.is_last);
}
