// The implicit GEMM, on 8-bit integers. A shortcut is rounded before it is added, so its sums are apart: the block
// makes those first, and keeps their results in registers.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
#include "generated.h"
#include "integer_tiles.h"
#include "gemm.h"

using Tile = Accumulator<LayerProducts>;

// `meanwhile()` runs in the waves that own the sums.
template <Depth PART, class Meanwhile>
DEVICE void sum_up(const Arguments& a, const Job& job, Input<Stored> x, const Epilogue& e, Tile& tile, Meanwhile meanwhile) {
    Shared& shared = block_memory<Shared>();
    Rows<Levels, InputCopy<VECTOR, !POINTWISE, !POINTWISE>, PART> rows(a, input_of(x, e), job);
    multiply(shared, job, rows, tile, [&]() INLINED {
        if (!tile.is_owner()) return;
        meanwhile();
        if (blockIdx.y == 0)
            tile.seed<OUTPUT_VECTOR, JOINED>(job.filter, [&](int filter) {
                return bias_of<OUTPUT_VECTOR>(e, a.weights, place_of(a, job, 0, filter).place.channel);
            });
    });
    constexpr int N = OUTPUT_VECTOR / JOINED;
    subtract_zeros<N, JOINED>(e, tile, job.steps * (TILE_DEPTH / DEPTH_WAVES), [&](int filter) {
        return job.group * a.filters + lesser(job.filter + filter, a.filters - N);
    });
    tile.gather_waves(shared.wave_sums);
}

struct ShortcutEnding;  // generated only if there is one

// The shortcut is finished during the main layer's first load.
template <class Tail, class Form = ShortcutEnding>
DEVICE void sum_up_both(const Arguments& a, const Job& job, Tile& tile, Tail& tail) {
    const Shortcut& shortcut = a.shortcut;
    Tile other;
    sum_up<Depth::SHORTCUT_ONLY>(a, job.between(shortcut.start, a.depth), shortcut.x, shortcut.epilogue, other, Idle());
    lds_barrier();
    sum_up<Depth::MAIN_ONLY>(a, job.between(0, shortcut.end_of_main), a.x, a.epilogue, tile, [&]() INLINED {
        each_place(a, job, other, [&](int* sums, Place at, bool) INLINED {
            Finisher<Form, OUTPUT_VECTOR>(shortcut.epilogue, at.channel).apply([&](auto finished) INLINED {
                tail.hold(at, convert<Early>(settled(finished(sums))));
            });
        });
    });
}

KERNEL integer_gemm(const Arguments a) {
    const Epilogue& e = a.epilogue;
    const Job job(a);
    Tile tile;
    Tail<OUTPUT_VECTOR, Tile::COUNT / OUTPUT_VECTOR> tail(e);
    const auto places = [&](auto visit) INLINED { each_place(a, job, tile, visit); };
    if constexpr (SHORTCUT) {
        sum_up_both(a, job, tile, tail);
    } else {
        sum_up<Depth::MAIN_ONLY>(a, job, a.x, e, tile, [&]() INLINED { tail.load_early(places); });
        if (!tile.gather_blocks(a, block_memory<Shared>().is_last)) return;
    }
    if (tile.is_owner()) tail.finish<SHORTCUT>(places);
    if constexpr (FINDS_RANGE) tail.reach.report(e.range);
}
