// Walking tensors of any layout. Python merges their axes and orders them, fastest first.
#pragma once
#include "kernel.h"

constexpr int MAX_RANK = 8;

struct alignas(8) Axes {
    int rank;
    Divisor lengths[8];
};

using Strides = int[MAX_RANK];

// The loops are unrolled, since an array that is indexed at run time would live in scratch memory.
struct Coordinates {
    int along[MAX_RANK] = {};

    DEVICE Coordinates(int index, const Axes& axes, int most_axes = MAX_RANK) {
        UNROLL for (int axis = 0; axis < MAX_RANK; ++axis) {
            if (axis < most_axes && axis < axes.rank) {
                const auto [rest, own] = divide(index, axes.lengths[axis]);
                along[axis] = own;
                index = rest;
            }
        }
    }
    DEVICE int offset(const Strides& strides) const {
        int sum = 0;
        UNROLL for (int axis = 0; axis < MAX_RANK; ++axis) sum += along[axis] * strides[axis];
        return sum;
    }
};

// The type in which a stored one is computed.
template <class T> struct ComputedOf { using type = T; };
template <> struct ComputedOf<f16> { using type = float; };
template <class T> using Computed = typename ComputedOf<T>::type;

template <class T, int N> DEVICE Pack<T, N> repeated(T value) {
    Pack<T, N> all;
    UNROLL for (int i = 0; i < N; ++i) all[i] = value;
    return all;
}
