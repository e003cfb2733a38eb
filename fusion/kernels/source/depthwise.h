// NHWC convolution with one filter per channel. A thread computes a patch of ROWS x COLUMNS pixels
// for VECTOR channels, and loads each input under the patch once.
//
// A kernel first declares its `Epilogue`, and the type in which x is `Stored`.
#pragma once
#include "place.h"

struct Arguments {
    Epilogue epilogue;
    Input<Stored> x;
    Input<Element> weights;  // weights[tap][channel]
    int patches;             // in all images, times the vectors
    int height, width, output_height, output_width, pad_top, pad_left, x_pitch;
    Divisor vectors, patch_columns, patch_rows;
};

constexpr int SPAN_Y = (ROWS - 1) * STRIDE_Y + (KERNEL_HEIGHT - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (COLUMNS - 1) * STRIDE_X + (KERNEL_WIDTH - 1) * DILATION_X + 1;
constexpr int ROW_UNROLL = IS_UNROLLED ? SPAN_Y : 1;

class Patch {
    using Sum = SumOf<Element>;
    const Arguments& a;
    int image, first_y, first_x;
    Sum sums[ROWS][COLUMNS][VECTOR] = {};

    // As a product and a sum, CDNA's compiler would pair the products, and widen their factors apart.
    static DEVICE float add_product(float sum, float x, float weight) { return fmaf(x, weight, sum); }
    static DEVICE int add_product(int sum, int x, int weight) { return add_short_product(sum, x, weight); }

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
        const int corner = opaque(((image * a.height + top) * a.width + left) * a.x_pitch + channel);
        const int channels = a.vectors.value * VECTOR;
        _Pragma("unroll ROW_UNROLL") for (int down = 0; down < SPAN_Y; down += ROWS == 1 ? DILATION_Y : 1) {
            Pack<Sum, VECTOR> inputs[SPAN_X];
            UNROLL for (int across = 0; across < SPAN_X; ++across) {
                const bool is_present = inside(top + down, a.height) & inside(left + across, a.width);
                inputs[across] = input(corner + (down * a.width + across) * a.x_pitch, is_present);
            }
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const int reach = down - r * STRIDE_Y, tap_y = reach / DILATION_Y;
                if (reach < 0 || reach % DILATION_Y != 0 || tap_y >= KERNEL_HEIGHT) continue;
                UNROLL for (int tap_x = 0; tap_x < KERNEL_WIDTH; ++tap_x) {
                    const auto factors = weight((tap_y * KERNEL_WIDTH + tap_x) * channels + channel);
                    UNROLL for (int c = 0; c < COLUMNS; ++c)
                        UNROLL for (int v = 0; v < VECTOR; ++v)
                            sums[r][c][v] =
                                add_product(sums[r][c][v], inputs[c * STRIDE_X + tap_x * DILATION_X][v], factors[v]);
                }
                UNROLL for (int i = 0; i < COLUMNS * VECTOR; ++i) settle(sums[r][i / VECTOR][i % VECTOR]);
            }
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
