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

    // Every thread of `range.blocks` blocks must get here, and be done with the LDS. Atomics on one word take
    // turns, so one thread speaks for its block.
    DEVICE void report(const Range& range) const {
        const auto counter = [&](int index) { return reinterpret_cast<int*>(&range.counters.words<1>(index)); };
        const auto join = [](Reach a, Reach b) { return Reach{fmaxf(a.below, b.below), fmaxf(a.above, b.above)}; };
        Reach block = across_lanes(*this, WAVE_SIZE - 1, join);
        auto& waves = block_memory<Reach[THREADS / WAVE_SIZE]>();
        lds_barrier();
        if (lane_index() == 0) waves[wave_index()] = block;
        lds_barrier();
        if (thread_index() != 0) return;
        UNROLL for (const Reach& wave : waves) block = join(block, wave);
        // Positive floats sort as their bits do.
        if (block.below > 0.0f) raise_to(counter(1), bit_cast<int>(block.below));
        if (block.above > 0.0f) raise_to(counter(2), bit_cast<int>(block.above));
        if (count_arrival(counter(0)) != range.blocks - 1) return;
        *counter(0) = 0;
        const Reach all = {bit_cast<float>(take(counter(1))), bit_cast<float>(take(counter(2)))};
        const float width = all.above + all.below, scale = width == 0.0f ? 1.0f : width / 255.0f;
        range.scale.store(0, scale);
        range.zero.store(0, static_cast<unsigned char>(round_to<unsigned char>(all.below / scale, 0.0f)));
    }
};
