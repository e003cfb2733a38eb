// Max, average and Lp pooling over up to three axes. A thread makes one vector of channels.
#include "arithmetic.h"
#include "walk.h"
#include "generated.h"

struct alignas(8) Slide {
    int length, x_stride, y_stride;
    int step, dilation, pad;
    int counted_from, counted_to;  // the positions that an average divides by
    Divisor outputs;
};

struct Arguments {
    Input<Element> x;
    Output<Element> y;
    Slide width, height, depth;
    int items, is_wide;
    int x_channel_stride, x_image_stride, y_image_stride;
    Divisor channel_vectors;
};

// Where a thread's window lies along one axis.
template <int TAPS> struct Span {
    const Slide& slide;
    int output;

    DEVICE int position(int tap) const { return output * slide.step - slide.pad + tap * slide.dilation; }
    DEVICE bool has(int tap) const { return inside(position(tap), slide.length); }
    DEVICE int offset(int tap) const { return has(tap) ? position(tap) * slide.x_stride : 0; }
    DEVICE int count() const {
        int counted = 0;
        for (int tap = 0; tap < TAPS; ++tap)
            counted += position(tap) >= slide.counted_from && position(tap) < slide.counted_to;
        return counted;
    }
};

// Taps in the padding load a real pixel and drop it. With no branch between them, a batch's loads overlap.
constexpr int PLANE = HEIGHT * WIDTH, TAPS = DEPTH * PLANE, BATCH = TAPS <= 9 ? TAPS : WIDTH <= 9 ? WIDTH : 8;

template <int N> DEVICE void pool_vector(const Arguments& a) {
    const auto [pixel, channel_vector] = divide(grid_index(), a.channel_vectors);
    const auto [line, x] = divide(pixel, a.width.outputs);
    const auto [plane, y] = divide(line, a.height.outputs);
    const auto [image, z] = divide(plane, a.depth.outputs);
    const Span<WIDTH> across = {a.width, x};
    const Span<HEIGHT> down = {a.height, y};
    const Span<DEPTH> deep = {a.depth, z};
    const int start = image * a.x_image_stride + channel_vector * N * a.x_channel_stride;

    auto pooled = repeated<Computed<Element>, N>(neutral());
    ROLLED for (int first = 0; first < TAPS; first += BATCH) {
        Pack<Element, N> loaded[BATCH];
        bool is_real[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const int tap = first + b, i = tap / PLANE, j = tap / WIDTH % HEIGHT, k = tap % WIDTH;
            is_real[b] = (tap < TAPS) & deep.has(i) & down.has(j) & across.has(k);
            loaded[b] = a.x.load<N>(start + deep.offset(i) + down.offset(j) + across.offset(k));
        }
        UNROLL for (int b = 0; b < BATCH; ++b) {
            if constexpr (sizeof(Element) == 1) {  // Only maxima. One select drops four bytes.
                using Bytes = Words<N>;
                Bytes bytes = bit_cast<Bytes>(loaded[b]);
                if (!is_real[b]) bytes = bit_cast<Bytes>(repeated<Element, N>(neutral()));
                loaded[b] = bit_cast<Pack<Element, N>>(bytes);
                is_real[b] = true;
            }
            UNROLL for (int i = 0; i < N; ++i)
                pooled[i] = is_real[b] ? combine(pooled[i], lift(convert<Computed<Element>>(loaded[b][i]), 0)) : pooled[i];
        }
    }
    const int count = deep.count() * down.count() * across.count();
    UNROLL for (int i = 0; i < N; ++i) pooled[i] = finish(pooled[i], count);
    const int place = z * a.depth.y_stride + y * a.height.y_stride + x * a.width.y_stride;
    a.y.store(image * a.y_image_stride + place + channel_vector * N, pooled);
}

KERNEL pool(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) pool_vector<VECTOR>(a);
    else pool_vector<1>(a);
}
