// Turns each tuple of indices into one number, by which a scatter's updates are then sorted.
#include "subscripts.h"

struct Arguments {
    Output<int> places;  // contiguous
    Subscripts subscripts;
    Axes axes;
    int items;
};

KERNEL locate(const Arguments a) {
    if (grid_index() >= a.items) return;
    a.places.store(grid_index(), offset_named(a.subscripts, Coordinates(grid_index(), a.axes)));
}
