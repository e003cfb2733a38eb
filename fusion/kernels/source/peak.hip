// Nothing but the multiplications that gemm.hip uses: how fast the chip can compute at best.
#include "kernel.h"
#include "generated.h"
#include "matrix.h"

struct Arguments {
    Output<float> result;
    int rounds;
};

struct Shared { Chunk chunks[MATRIX_FILTERS * 8]; };

KERNEL peak(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    Pack<float, RUN> values;
    UNROLL for (int i = 0; i < RUN; ++i) values[i] = (thread_index() * 7 + i * 13) % 31 * 0.01f - 0.15f;
    shared.chunks[thread_index()] = bit_cast<Chunk>(convert<Element>(values));
    barrier();

    const Swizzled<8> tile = {shared.chunks};
    const auto filters = Matrix::load_filters(tile, 0, 0);
    using Floats = Pack<float, sizeof(Matrix::Pixels) / 4>;
    Floats pixels[BLOCKS];
    UNROLL for (int i = 0; i < BLOCKS; ++i) pixels[i] = bit_cast<Floats>(Matrix::load_pixels(tile, i * 16, 0));
    Sums sums[BLOCKS] = {};
    _Pragma("unroll 4") for (int round = 0; round < a.rounds; ++round)
        UNROLL for (int i = 0; i < BLOCKS; ++i) {
            UNROLL for (float& word : pixels[i].items) settle(word);  // or the products leave the loop
            Matrix::multiply(sums[i], bit_cast<Matrix::Pixels>(pixels[i]), filters);
        }

    float total = 0.0f;
    UNROLL for (int i = 0; i < BLOCKS; ++i)
        UNROLL for (int n = 0; n < RUNS * RUN; ++n) total += sums[i][n / RUN][n % RUN];
    a.result.store(grid_index(), total);
}
