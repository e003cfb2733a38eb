// The range of a dense tensor, where the kernel that made it did not find that.
#include "range.h"

struct Arguments {
    Range range;
    Input<float> x;
    int count;
};

constexpr int VECTOR = 4, BATCH = 4;

KERNEL find_range(const Arguments a) {
    const unsigned vectors = a.count / VECTOR, threads = a.range.blocks * THREADS;
    Reach reach;
    ROLLED for (unsigned first = grid_index(); first < vectors; first += BATCH * threads) {
        Pack<float, VECTOR> loaded[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b)
            loaded[b] = a.x.load<VECTOR>(lesser(first + b * threads, vectors - 1) * VECTOR);
        UNROLL for (int i = 0; i < BATCH * VECTOR; ++i) reach.cover(loaded[i / VECTOR][i % VECTOR]);
    }
    if (grid_index() < a.count % VECTOR) reach.cover(a.x[vectors * VECTOR + grid_index()]);
    reach.report(a.range);
}
