// The implicit GEMM, on floats. A shortcut's products join the same sums.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "gemm.h"

KERNEL gemm(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const Epilogue& e = a.epilogue;
    const Job job(a);
    const Input<Element> x = POINTWISE && a.other_x && job.group >= a.first_other_group ? a.other_x : a.x;
    Rows<Input<Element>, TileCopy<Element, VECTOR, !POINTWISE>, SHORTCUT ? Depth::BOTH : Depth::MAIN_ONLY> rows(a, x, job);
    Accumulator<PlainProducts> tile;
    multiply(shared, job, rows, tile, [&]() INLINED {
        if (!tile.is_owner() || blockIdx.y > 0) return;
        const auto z = [&](float* sums, Place at, bool) { add_z<OUTPUT_VECTOR>(e, at, sums); };
        const auto bias = [&](int filter) { return e.bias.read<OUTPUT_VECTOR>(place_of(a, job, 0, filter).place.channel); };
        if (e.bias) tile.seed<OUTPUT_VECTOR>(job.filter, bias);
        if (e.z) each_place(a, job, tile, z);
    });
    tile.gather_waves(shared.wave_sums);
    if (!tile.gather_blocks(a, shared.is_last)) return;
    if (tile.is_owner())
        each_place(a, job, tile, [&](float* sums, Place at, bool is_real) {
            if (is_real || !COPIES_NEED_REGISTERS) finish_and_store<OUTPUT_VECTOR>(e, at, sums, is_real);
        });
}
