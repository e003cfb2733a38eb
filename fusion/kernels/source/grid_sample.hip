// Samples a picture or a volume at the points of a grid. A thread takes one point, for neighbouring channels.
#include "walk.h"
#include "generated.h"

struct alignas(8) Side {
    int length, step;
    Divisor period;  // of its reflections
};

struct Arguments {
    Input<Element> x;
    Input<Coordinate> grid;
    Output<Element> y;
    Side sides[3];  // as a point lists them: the width first
    Axes axes;
    int items, is_wide;
    int spacing;  // of a point's coordinates
    int x_strides[8], y_strides[8], grid_strides[8];
};

// From the grid's -1 to 1, to pixels. What is no position at all is the first edge, as in ONNX Runtime.
DEVICE float in_pixels(float coordinate, int length) {
    float scaled = ALIGNS_CORNERS ? (coordinate + 1.0f) * 0.5f * (length - 1) : (coordinate + 1.0f) * length;
    settle(scaled);  // An FMA would round otherwise, and might pick another nearest pixel.
    const float position = ALIGNS_CORNERS ? scaled : (scaled - 1.0f) * 0.5f;
    return fabsf(position) <= 0x1p62f ? position : ALIGNS_CORNERS ? 0.0f : -0.5f;
}

// The pixel that stands at `index` of the padded side. Among zeros, that may lie outside.
DEVICE int padded(int index, const Side& side) {
    if constexpr (REPEATS_BORDER) return index < 0 ? 0 : lesser(index, side.length - 1);
    if constexpr (!REFLECTS) return index;
    const int phase = divide(index + side.period.value, side.period).remainder;
    return phase < side.length ? phase : side.period.value - phase - !ALIGNS_CORNERS;
}

DEVICE float weight_of(int tap, float fraction) {
    constexpr float A = -0.75f;
    const float distance = fabsf(tap - (TAPS - 1) / 2 - fraction);
    if constexpr (TAPS < 4) return TAPS == 1 ? 1.0f : tap ? fraction : 1.0f - fraction;
    if (tap == 1 || tap == 2) return ((A + 2) * distance - (A + 3)) * distance * distance + 1;
    return ((A * distance - 5 * A) * distance + 8 * A) * distance - 4 * A;
}

struct Tap {
    int offset;
    float weight;
    bool is_inside;
};

DEVICE void find_taps(Tap (&taps)[TAPS], float coordinate, const Side& side) {
    const float position = in_pixels(coordinate, side.length);
    const float whole = TAPS == 1 ? rintf(position) : floorf(position);
    // The same pixels, at a distance that an int holds.
    const float near = REFLECTS ? fmodf(whole, side.period.value) : clip(whole, -TAPS, side.length + TAPS);
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
        const int index = padded(static_cast<int>(near) + tap - (TAPS - 1) / 2, side);
        const bool is_inside = REPEATS_BORDER || REFLECTS || inside(index, side.length);
        taps[tap] = {index * side.step, weight_of(tap, position - whole), is_inside};
    }
}

template <int N> DEVICE void sample_vector(const Arguments& a) {
    const Coordinates at(grid_index(), a.axes, SIDES + 2);
    const int start = at.offset(a.x_strides), point = at.offset(a.grid_strides);
    Coordinate coordinates[SIDES];
    UNROLL for (int side = 0; side < SIDES; ++side) coordinates[side] = a.grid[point + side * a.spacing];
    Tap taps[SIDES][TAPS];
    UNROLL for (int side = 0; side < SIDES; ++side)
        find_taps(taps[side], convert<float>(coordinates[side]), a.sides[side]);
    Pack<float, N> sum{};
    UNROLL for (int corner = 0; corner < TAPS * TAPS * (SIDES == 3 ? TAPS : 1); ++corner) {
        Tap joint{0, 1.0f, true};
        UNROLL for (int side = 0, rest = corner; side < SIDES; ++side, rest /= TAPS) {
            const Tap& own = taps[side][rest % TAPS];
            joint = {joint.offset + own.offset, joint.weight * own.weight, joint.is_inside && own.is_inside};
        }
        const auto values = convert<float>(load_or_zero<N>(a.x, start + joint.offset, joint.is_inside));
        UNROLL for (int i = 0; i < N; ++i) sum[i] += values[i] * joint.weight;
    }
    a.y.store(at.offset(a.y_strides), sum);
}

KERNEL grid_sample(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) sample_vector<VECTOR>(a);
    else sample_vector<1>(a);
}
