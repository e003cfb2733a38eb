// NHWC convolution with one filter per channel, or in groups too narrow for a product of matrices. A thread
// computes a patch, straight from global memory.
//
// A kernel first declares its `Epilogue`, and the type in which x is `Stored`.
#pragma once
#include "patch.h"
#include "place.h"

struct Arguments {
    Epilogue epilogue;
    Input<Stored> x;
    Input<Element> weights;  // weights[channel of the group][tap][filter]
    int patches;             // in all images, times the vectors
    int height, width, output_height, output_width, pad_top, pad_left, x_pitch;
    Divisor vectors, patch_columns, patch_rows;
    // Unused unless IS_GROUPED.
    int group_channels;
    Divisor group_filters;
};

class Patch : PatchSums<SumOf<Element>> {
    const Arguments& a;
    int image, first_y, first_x;

public:
    int channel;

    DEVICE Patch(const Arguments& a, int index) : a(a) {
        const auto [patch, vector] = divide(index, a.vectors);
        const auto [line, patch_x] = divide(patch, a.patch_columns);
        const auto [own_image, patch_y] = divide(line, a.patch_rows);
        image = own_image;
        first_y = patch_y * ROWS;
        first_x = patch_x * COLUMNS;
        channel = vector * VECTOR;
    }

    // `input(index, is_present)` and `weight(index)` give VECTOR factors each.
    template <class Input, class Weight> DEVICE void convolve(Input input, Weight weight) {
        const int top = first_y * STRIDE_Y - a.pad_top, left = first_x * STRIDE_X - a.pad_left;
        const int first = IS_GROUPED ? divide(channel, a.group_filters).quotient * a.group_channels : channel;
        const int filters = a.vectors.value * VECTOR;
        ROLLED for (int done = 0; done < (IS_GROUPED ? a.group_channels : 1); done += VECTOR) {
            const int corner = opaque(((image * a.height + top) * a.width + left) * a.x_pitch + first + done);
            add_window(
                [&](int down, int across) {
                    const bool is_present = inside(top + down, a.height) & inside(left + across, a.width);
                    return input(corner + (down * a.width + across) * a.x_pitch, is_present);
                },
                [&](int tap, int from) {
                    return weight(((done + from) * KERNEL_HEIGHT * KERNEL_WIDTH + tap) * filters + channel);
                });
        }
    }

    // Calls `visit(sums, place, is_real)` on each pixel.
    template <class Visit> DEVICE void each_pixel(Visit visit) {
        const int first_pixel = (image * a.output_height + first_y) * a.output_width + first_x;
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int c = 0; c < COLUMNS; ++c) {
                const bool is_real = (r == 0 || first_y + r < a.output_height) & (c == 0 || first_x + c < a.output_width);
                visit(sums[r][c], Place{first_pixel, channel, channel, r * a.output_width + c, r * COLUMNS + c}, is_real);
            }
    }
};
