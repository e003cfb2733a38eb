// Copies from the positions that a tensor on the device names.
#include "subscripts.h"

struct Arguments {
    Input<Element> x;
    Output<Element> y;
    Subscripts subscripts;
    Axes axes;
    int items, is_wide;
    int x_strides[8], y_strides[8];
};

// A kernel cannot raise an error, so an index out of range gives zeros.
template <int N> DEVICE void gather_vector(const Arguments& a) {
    const Coordinates at(grid_index(), a.axes);
    const int named = offset_named(a.subscripts, at);
    Pack<Element, N> values{};
    if (named >= 0) values = a.x.load<N>(at.offset(a.x_strides) + named);
    a.y.store(at.offset(a.y_strides), values);
}

KERNEL gather(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) gather_vector<VECTOR>(a);
    else gather_vector<1>(a);
}
