// The depthwise convolution, on 8-bit integers. Each factor loses its zero point as it is unpacked.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
#include "generated.h"
#include "integers.h"
#include "depthwise.h"

using Factors = Pack<int, VECTOR>;

DEVICE Reach compute_patch(const Arguments& a) {
    const Epilogue& e = a.epilogue;
    const Levels x(a.x, e);
    Patch patch(a, grid_index());
    Pack<Weight, VECTOR> zeros{};
    if constexpr (HAS_WEIGHT_ZEROS) zeros = e.weight_zeros.load<VECTOR>(patch.channel);

    const auto input = [&](int index, bool is_present) {
        StoredLoad<VECTOR> load;
        load.start(a.x, 0, index, is_present);
        const auto stored = load.result();
        const int zero = is_present ? x.zero : 0;
        Factors factors;
        UNROLL for (int v = 0; v < VECTOR; ++v) {
            if constexpr (QUANTIZES_INPUT) factors[v] = bit_cast<int>(x.quantized(stored[v]).biased) - bit_cast<int>(ROUNDER);
            else factors[v] = stored[v] - zero;
        }
        return factors;
    };
    patch.convolve(input, [&](int index) {
        const auto stored = bit_cast<Pack<Weight, VECTOR>>(a.weights.load<VECTOR>(index));
        Factors factors;
        UNROLL for (int v = 0; v < VECTOR; ++v) factors[v] = stored[v] - zeros[v];
        return factors;
    });
    const auto each_real_pixel = [&](auto visit) INLINED {
        patch.each_pixel([&](int* sums, Place at, bool is_real) INLINED {
            if (is_real) visit(sums, at, true);
        });
    };
    return finish<VECTOR>(e, each_real_pixel, [](const int* sums, Place) {
        Factors own;
        UNROLL for (int v = 0; v < VECTOR; ++v) own[v] = sums[v];
        return own;
    });
}

KERNEL integer_depthwise(const Arguments a) {
    const Reach reach = grid_index() < a.patches ? compute_patch(a) : Reach();
    if constexpr (FINDS_RANGE) reach.report(a.epilogue.range, block_memory<int>());
}
