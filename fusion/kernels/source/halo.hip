// The convolution from a halo, on floats.
#include "arithmetic.h"
#include "generated.h"
#include "float_tiles.h"
#include "halo.h"

// One result with its bias and Z, term by term.
DEVICE float plain_sum(const Arguments& a, int pixel, int filter) {
    const auto [image, y] = divide(pixel / a.output_width, a.output_height);
    const int first = Job::group_start(a, filter), channels = PICTURE ? PICTURE_CHANNELS : a.group_depth;
    float sum = a.epilogue.bias ? convert<float>(a.epilogue.bias[filter]) : 0.0f;
    if (a.epilogue.z) sum += convert<float>(a.epilogue.z[pixel * a.epilogue.z_pitch + filter]);
    ROLLED for (int tap = 0; tap < KERNEL_HEIGHT * KERNEL_WIDTH; ++tap) {
        const int tap_y = tap / KERNEL_WIDTH, tap_x = tap % KERNEL_WIDTH;
        const int down = y * STRIDE_Y - a.pad_top + tap_y * DILATION_Y;
        const int across = pixel % a.output_width * STRIDE_X - a.pad_left + tap_x * DILATION_X;
        const int start = image * a.image_stride + down * a.line_stride + across * a.pixel_stride;
        const int weights = filter * a.filter_pitch + (PICTURE ? tap_y * a.tap_pitch + tap_x * 4 : tap * a.tap_pitch);
        const bool is_present = inside(down, a.height) && inside(across, a.width);
        ROLLED for (int c = 0; c < channels; ++c) {
            const float x = is_present ? convert<float>(a.x[start + (first + c) * a.channel_stride]) : 0.0f;
            sum += x * convert<float>(a.weights[weights + c]);
        }
    }
    return sum;
}

// The zeros among the filters meet inputs that are not theirs, and would make a NaN of an infinity there.
// So a lane that has any computes its results again.
DEVICE void mend_strays(const Arguments& a, const Job& job, Tile& tile) {
    float total = 0.0f;
    tile.each_vector<N, 1>(0, 0, [&](float* sums, int, int, Slot) { UNROLL for (int n = 0; n < N; ++n) total += sums[n]; });
    if (total == total) return;
    ROLLED for (int ordinal = 0; ordinal < Tile::COUNT; ++ordinal) {
        int own_pixel = 0, own_filter = 0;
        tile.each_vector<N, 1>(0, job.filter, [&](float*, int pixel, int filter, Slot slot) {
            if (slot.ordinal == ordinal / N) own_pixel = pixel, own_filter = filter + ordinal % N;
        });
        const auto result = job.result(a, own_pixel);
        const float sum = plain_sum(a, result.line * a.output_width + result.column, lesser(own_filter, a.filters - 1));
        tile.each_vector<N, 1>(0, 0, [&](float* sums, int, int, Slot slot) {
            UNROLL for (int n = 0; n < N; ++n) sums[n] = slot.ordinal * N + n == ordinal ? sum : sums[n];
        });
    }
}

DEVICE void store_means(const Arguments& a, const Job& job, Results& results) {
    const int vector = thread_index() % ROW_VECTORS, part = thread_index() / ROW_VECTORS;
    Pack<float, N> share{};
    UNROLL for (int first = 0; first < TILE_PIXELS; first += MEAN_PARTS)
        if (first + MEAN_PARTS <= TILE_PIXELS || first + part < TILE_PIXELS)
            add_to(share.items, convert<float>(bit_cast<Pack<Element, N>>(Vector(results.rows[first + part][vector]))));
    UNROLL for (int n = 0; n < N; ++n) results.means.shares[part][vector * N + n] = share[n];
    results.means.report(a.means, job.strip, job.down * a.tiles_across.value + job.across, job.filter);
    results.means.gather(a.means, job.strip, job.strip * a.filter_tiles.value + job.filter_tile, job.filter, job.filter + 1);
}

KERNEL halo(const Arguments a) {
    const Job job(a);
    Products products(a);
    Tile& tile = products.tile;
    const auto places = [&](auto visit) INLINED { each_place(a, job, tile, visit); };
    if (!sum_up(a, job, products, [&](bool seeds) INLINED { if (seeds) seed_with_z<N>(a.epilogue, places); })) return;
    if constexpr (HAS_STRAYS) if (tile.is_owner()) mend_strays(a, job, tile);
    if constexpr (POOLS) store_maxima(a, job, keep_results(a, job, tile));
    else if constexpr (FINDS_MEANS) store_means(a, job, keep_results(a, job, tile));
    else if (tile.is_owner())
        places([&](float* sums, Place at, bool is_real) { finish_and_store<N>(a.epilogue, at, sums, is_real); });
}
