// Linear and cubic resizing along two axes. The host works out each output position's taps and weights.
#include "walk.h"
#include "generated.h"

struct alignas(8) Filter {
    Input<int> offsets;  // into x, by output position and tap
    Input<float> weights;
    int taps;        // even
    int strides[8];  // to a position's first tap
};

struct Arguments {
    Input<Element> x;
    Output<Element> y;
    Filter outer, inner;
    Axes axes;
    int items, is_wide;
    int x_strides[8], y_strides[8];
};

struct TwoTaps {
    Pack<int, 2> offsets;
    Pack<float, 2> weights;

    DEVICE TwoTaps(const Filter& filter, int index)
        : offsets(filter.offsets.load<2>(index)), weights(filter.weights.load<2>(index)) {}
};

template <int N> DEVICE void interpolate_vector(const Arguments& a) {
    const Coordinates at(grid_index(), a.axes);
    const int start = at.offset(a.x_strides);
    const int first_row = at.offset(a.outer.strides), first_column = at.offset(a.inner.strides);
    Pack<float, N> sum{};
    ROLLED for (int row = 0; row < a.outer.taps; row += 2) {
        const TwoTaps down(a.outer, first_row + row);
        ROLLED for (int column = 0; column < a.inner.taps; column += 2) {
            const TwoTaps across(a.inner, first_column + column);
            UNROLL for (int tap = 0; tap < 4; ++tap) {
                const auto values = a.x.read<N>(start + down.offsets[tap / 2] + across.offsets[tap % 2]);
                UNROLL for (int i = 0; i < N; ++i)
                    sum[i] += values[i] * (down.weights[tap / 2] * across.weights[tap % 2]);
            }
        }
    }
    a.y.store(at.offset(a.y_strides), sum);
}

KERNEL interpolate(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) interpolate_vector<VECTOR>(a);
    else interpolate_vector<1>(a);
}
