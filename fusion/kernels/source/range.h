// DynamicQuantizeLinear's scale and zero point, found by whichever kernel has the tensor's values at hand.
#pragma once
#include "quantize.h"
#include "wave.h"

struct alignas(8) Range {
    Output<float> scale;
    Output<unsigned char> zero;
    Output<int> counters;  // the blocks that have arrived, and the two reaches
    int blocks;
};

// How far some values reach on each side of zero. A NaN counts for nothing.
struct Reach {
    float below = 0.0f, above = 0.0f;

    DEVICE void cover(float x) {
        below = fmaxf(below, -x);
        above = fmaxf(above, x);
    }

    // Every thread of `range.blocks` blocks must get here. `flag` is in LDS.
    DEVICE void report(const Range& range, int& flag) const {
        const auto counter = [&](int index) { return reinterpret_cast<int*>(&range.counters.words<1>(index)); };
        const auto join = [](Reach a, Reach b) { return Reach{fmaxf(a.below, b.below), fmaxf(a.above, b.above)}; };
        const Reach wave = across_lanes(*this, WAVE_SIZE - 1, join);
        if (lane_index() == 0) {  // Positive floats sort as their bits do.
            raise_to(counter(1), bit_cast<int>(wave.below));
            raise_to(counter(2), bit_cast<int>(wave.above));
        }
        if (!arrives_last(range.counters, 0, range.blocks, flag) || thread_index() != 0) return;
        const Reach all = {bit_cast<float>(take(counter(1))), bit_cast<float>(take(counter(2)))};
        const float width = all.above + all.below, scale = width == 0.0f ? 1.0f : width / 255.0f;
        range.scale.store(0, scale);
        range.zero.store(0, static_cast<unsigned char>(round_to<unsigned char>(all.below / scale, 0.0f)));
    }
};
