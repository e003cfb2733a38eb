// Tuples of indices that a tensor on the device holds. A negative index counts from the end.
#pragma once
#include "walk.h"
#include "generated.h"

struct alignas(8) Subscripts {
    Input<Subscript> data;
    int count, spacing;        // of a tuple's indices
    int lengths[8], steps[8];  // of the axes that they index
    int strides[8];            // from tuple to tuple
};

// The offset that a tuple names, or -1 if an index is out of range.
DEVICE int offset_named(const Subscripts& subscripts, const Coordinates& at) {
    const int first = at.offset(subscripts.strides);
    int offset = 0;
    UNROLL for (int axis = 0; axis < MAX_RANK; ++axis) {
        if (axis == subscripts.count) break;
        const Subscript index = subscripts.data[first + axis * subscripts.spacing];
        const int length = subscripts.lengths[axis];
        if (index < -length || index >= length) return -1;
        offset += static_cast<int>(index < 0 ? index + length : index) * subscripts.steps[axis];
    }
    return offset;
}
