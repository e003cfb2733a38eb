// Reductions across the lanes of a wave, with no LDS and no barrier. The whole wave must call them.
#pragma once
#include "kernel.h"

template <int DISTANCE, class T> DEVICE T from_other_lane(const T& own) {
    constexpr int WORDS = (sizeof(T) + 3) / 4;
    struct Padded { T values[4 * WORDS / sizeof(T)]; };
    auto words = bit_cast<Pack<unsigned, WORDS>>(Padded{{own}});
    UNROLL for (int i = 0; i < WORDS; ++i) words[i] = swap_lanes<DISTANCE>(words[i]);
    return bit_cast<Padded>(words).values[0];
}

// Combines the lanes whose indices differ only in `lane_bits`, within each LANES neighbours and in a fixed order.
// Each of them gets the result, provided that `combine` does not care which operand comes first.
template <int LANES = WAVE_SIZE, class T, class Combine> DEVICE T across_lanes(T own, int lane_bits, Combine combine) {
    static_assert(LANES <= WAVE_SIZE);
    if constexpr (LANES > 1) {
        if (lane_bits & LANES / 2) own = combine(own, from_other_lane<LANES / 2>(own));
        own = across_lanes<LANES / 2>(own, lane_bits, combine);
    }
    return own;
}
