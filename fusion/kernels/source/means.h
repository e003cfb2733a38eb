// The mean of each plane of a layer's result, from the blocks that compute its tiles. The order of the sums is fixed.
#pragma once
#include "kernel.h"

struct alignas(8) Means {
    Output<Element> y;
    Output<float> totals;  // [image][tile][channel], if an image has several tiles
    Output<int> arrivals;
    int tiles, channels;
    float per_pixel;
};

// LDS for WIDTH channels, of each of which the block's threads have PARTS shares.
template <int PARTS, int WIDTH> struct MeanShares {
    float shares[PARTS][WIDTH];
    int is_last;

    // Once each thread has written its own.
    DEVICE void report(const Means& m, int image, int tile, int first_channel) {
        add_up(m, first_channel, PARTS, [&](int channel, float total) {
            if (m.tiles > 1) m.totals.store((image * m.tiles + tile) * m.channels + channel, total);
            else m.y.store(image * m.channels + channel, total * m.per_pixel);
        });
    }

    // After the reports on these channels. The blocks that have the image's other tiles name the same counter.
    DEVICE void gather(const Means& m, int image, int counter, int first_channel, int end) {
        if (m.tiles == 1 || !arrives_last(m.arrivals, counter, m.tiles, is_last)) return;
        constexpr int GATHERERS = lesser(PARTS, THREADS / WIDTH), LOADS = 8;
        const int own = thread_index() % WIDTH, part = thread_index() / WIDTH;
        ROLLED for (int first = first_channel; first < end; first += WIDTH) {
            const int start = image * m.tiles * m.channels + lesser(first + own, m.channels - 1);
            float share = 0.0f;
            ROLLED for (int tile = part; tile < m.tiles; tile += LOADS * GATHERERS) {
                float totals[LOADS];
                UNROLL for (int i = 0; i < LOADS; ++i)
                    totals[i] = m.totals.load<1>(start + lesser(tile + i * GATHERERS, m.tiles - 1) * m.channels)[0];
                UNROLL for (int i = 0; i < LOADS; ++i) share += tile + i * GATHERERS < m.tiles ? totals[i] : 0.0f;
            }
            if (part < GATHERERS) shares[part][own] = share;
            add_up(m, first, GATHERERS, [&](int channel, float total) {
                m.y.store(image * m.channels + channel, total * m.per_pixel);
            });
            lds_barrier();
        }
    }

private:
    template <class Store> DEVICE void add_up(const Means& m, int first_channel, int parts, Store store) {
        static_assert(WIDTH <= THREADS);
        lds_barrier();
        if (thread_index() >= WIDTH || first_channel + thread_index() >= m.channels) return;
        float total = 0.0f;
        UNROLL for (int part = 0; part < parts; ++part) total += shares[part][thread_index()];
        store(first_channel + thread_index(), total);
    }
};
