// sum = a + b, and y = sum * sum.
#include "kernel.h"
#include "generated.h"

struct Arguments {
    Input<Element> a, b;
    Output<Element> y, sum;
    int items;
};

KERNEL toy(const Arguments a) {
    if (grid_index() >= a.items) return;
    const float sum = convert<float>(a.a[grid_index()]) + convert<float>(a.b[grid_index()]);
    a.sum.store(grid_index(), sum);
    a.y.store(grid_index(), sum * sum);
}
