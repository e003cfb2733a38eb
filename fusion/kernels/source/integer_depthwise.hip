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
    Tail<VECTOR, ROWS * COLUMNS> tail(e);
    const auto places = [&](auto visit) INLINED {
        patch.each_pixel([&](int* sums, Place at, bool is_real) INLINED {
            if (is_real) visit(sums, at, true);
        });
    };
    tail.load_early(places);
    if (e.bias) {
        const auto bias = e.bias.load<VECTOR>(patch.channel);
        patch.each_pixel([&](int* sums, Place, bool) { add_to(sums, bias); });
    }

    const auto input = [&](int index, bool is_present) {
        StoredLoad<VECTOR> load;
        load.start(a.x, 0, index, is_present);
        const auto stored = load.result();
        const int zero = is_present ? x.zero : 0;
        Factors factors;
        UNROLL for (int v = 0; v < VECTOR; ++v) {
            if constexpr (QUANTIZES_INPUT)
                factors[v] = bit_cast<int>(x.quantizer(stored[v]).biased()) - bit_cast<int>(ROUNDER);
            else
                factors[v] = stored[v] - zero;
        }
        return factors;
    };
    patch.convolve(input, [&](int index) {
        const auto stored = bit_cast<Pack<Weight, VECTOR>>(a.weights.load<VECTOR>(index));
        Factors factors;
        UNROLL for (int v = 0; v < VECTOR; ++v) factors[v] = stored[v] - zeros[v];
        return factors;
    });
    tail.finish(places);
    return tail.reach;
}

KERNEL integer_depthwise(const Arguments a) {
    const Reach reach = grid_index() < a.patches ? compute_patch(a) : Reach();
    if constexpr (FINDS_RANGE) reach.report(a.epilogue.range);
}
