// Copies between any two strided layouts, converting the type. A thread stores VECTOR neighbours
// along the destination's innermost axis; Python orders the axes so that the loads coalesce.
#include "kernel.h"
#include "generated.h"

constexpr int MAX_RANK = 8;

struct Arguments {
    Input<Source> source;
    Output<Destination> destination;
    int vectors, rank;
    int vector_axis;    // which of the axes counts vectors
    int source_length;  // along that axis, in elements; zeros follow it
    int source_step;    // from one element of a vector to the next
    int is_one_load;
    Divisor lengths[8];  // fastest first
    int source_strides[8], destination_strides[8];
};

KERNEL copy(const Arguments a) {
    if (grid_index() >= a.vectors) return;
    int rest = grid_index(), from = 0, to = 0, first = 0;
    UNROLL for (int axis = 0; axis < MAX_RANK; ++axis) {
        if (axis == a.rank) break;
        const auto [quotient, position] = divide(rest, a.lengths[axis]);
        from += position * a.source_strides[axis];
        to += position * a.destination_strides[axis];
        if (axis == a.vector_axis) first = position * VECTOR;
        rest = quotient;
    }
    Pack<Source, VECTOR> values{};
    if (a.is_one_load) {
        values = a.source.load<VECTOR>(from);
    } else {
        UNROLL for (int i = 0; i < VECTOR; ++i)
            if (first + i < a.source_length) values[i] = a.source[from + i * a.source_step];
    }
    a.destination.store(to, values);
}
