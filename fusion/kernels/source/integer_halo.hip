// The convolution from a halo, on 8-bit integers. A picture of floats is quantized once, on its way to the LDS.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
#include "generated.h"
#include "integer_tiles.h"
#include "halo.h"

KERNEL integer_halo(const Arguments a) {
    const Job job(a);
    Products products(a);
    Tile& tile = products.tile;
    Tail<N, Tile::COUNT / N> tail(a.epilogue);
    const auto places = [&](auto visit) INLINED { each_place(a, job, tile, visit); };
    if (!sum_up(a, job, products, [&](bool) INLINED { if (!POOLS && tile.is_owner()) tail.load_early(places); })) return;
    if constexpr (POOLS) store_maxima(a, job, keep_results(a, job, tile));
    else if (tile.is_owner()) tail.finish(places);
    if constexpr (FINDS_RANGE) tail.reach.report(a.epilogue.range);
}
