// Nothing but the multiplications that gemm.hip uses: how fast the chip can compute at best.
#include "kernel.h"
#include "generated.h"
#include "matrix.h"

struct Arguments {
    Output<float> result;
    int rounds;
};

// Not zeros, which a chip multiplies on less power and so at a higher clock.
template <class Operand> DEVICE Operand noise(int seed) {
    constexpr int COUNT = sizeof(Operand) / sizeof(Element);
    Pack<float, COUNT> values;
    UNROLL for (int i = 0; i < COUNT; ++i) values[i] = (lane_index() % 16 * 7 + i * 13 + seed) % 97 * 0.01f - 0.48f;
    if constexpr (SAME<Sum, int>) UNROLL for (float& value : values.items) value *= 256.0f;
    return bit_cast<Operand>(convert<Element>(values));
}

KERNEL peak(const Arguments a) {
    using Floats = Pack<float, sizeof(Matrix::Pixels) / 4>;
    const auto filters = noise<Matrix::Filters>(0);
    Floats pixels[BLOCKS];
    UNROLL for (int i = 0; i < BLOCKS; ++i) pixels[i] = noise<Floats>(i + 1);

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
