// Copies with a table of source positions along some axes: padding, reversal, tiling, nearest resizing.
#include "walk.h"
#include "generated.h"

struct Arguments {
    Input<Element> x, fill;  // an absent fill is zero
    Input<int> tables;       // a negative position stands for the fill
    Output<Element> y;
    Axes axes;
    int items, is_wide;
    int table_starts[8];  // counted from 1; zero along an axis with no table
    int x_strides[8], y_strides[8];
};

template <int N> DEVICE void remap_vector(const Arguments& a) {
    Coordinates at(grid_index(), a.axes);
    const int place = at.offset(a.y_strides);
    bool is_filled = false;
    UNROLL for (int axis = 0; axis < MAX_RANK; ++axis) {
        if (a.table_starts[axis]) at.along[axis] = a.tables[a.table_starts[axis] - 1 + at.along[axis]];
        is_filled |= at.along[axis] < 0;
    }
    if (is_filled) a.y.store(place, repeated<Element, N>(a.fill ? a.fill[0] : 0));
    else a.y.store(place, a.x.load<N>(at.offset(a.x_strides)));
}

KERNEL remap(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) remap_vector<VECTOR>(a);
    else remap_vector<1>(a);
}
