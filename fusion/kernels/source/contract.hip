// Sums of products along any axes, a thread for each. It serves the types that the GEMM lacks.
#include "walk.h"
#include "generated.h"

struct alignas(8) Factor {
    Input<Element> data;
    int strides[8], term_strides[8];
};

struct Arguments {
    Factor factors[2];  // the second may be absent
    Output<Element> y;  // contiguous
    Axes axes, term_axes;
    int items, terms;
};

KERNEL contract(const Arguments a) {
    if (grid_index() >= a.items) return;
    const Coordinates at(grid_index(), a.axes);
    const int starts[] = {at.offset(a.factors[0].strides), at.offset(a.factors[1].strides)};
    Element sum = 0;
    for (int term = 0; term < a.terms; ++term) {
        const Coordinates along(term, a.term_axes);
        Element product = 1;
        UNROLL for (int i = 0; i < 2; ++i) {
            const Factor& factor = a.factors[i];
            if (factor.data) product *= factor.data[starts[i] + along.offset(factor.term_strides)];
        }
        sum += product;
    }
    a.y.store(grid_index(), sum);
}
