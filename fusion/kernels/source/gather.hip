// Copies from the positions along one axis that a tensor on the device names.
#include "walk.h"
#include "generated.h"

struct Arguments {
    Input<Element> x;
    Input<Subscript> indices;
    Output<Element> y;
    Axes axes;
    int items, is_wide;
    int length, step;  // of x along that axis
    int x_strides[8], index_strides[8], y_strides[8];
};

// A kernel cannot raise an error, so an index out of range gives zeros.
template <int N> DEVICE void gather_vector(const Arguments& a) {
    const Coordinates at(grid_index(), a.axes);
    const Subscript index = a.indices[at.offset(a.index_strides)];
    Pack<Element, N> values{};
    if (index >= -a.length && index < a.length)
        values = a.x.load<N>(at.offset(a.x_strides) + static_cast<int>(index < 0 ? index + a.length : index) * a.step);
    a.y.store(at.offset(a.y_strides), values);
}

KERNEL gather(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) gather_vector<VECTOR>(a);
    else gather_vector<1>(a);
}
