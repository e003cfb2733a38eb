// NHWC convolution with one filter per channel. A thread computes a patch of ROWS x COLUMNS pixels
// for VECTOR channels, and loads each input under the patch once.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"

struct Arguments {
    Epilogue epilogue;
    Input<Element> x, weights;  // weights[tap][channel]
    int patches;                // in all images, times the vectors
    int height, width, output_height, output_width, pad_top, pad_left, x_pitch;
    Divisor vectors, patch_columns, patch_rows;
};

constexpr int SPAN_Y = (ROWS - 1) * STRIDE_Y + (KERNEL_HEIGHT - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (COLUMNS - 1) * STRIDE_X + (KERNEL_WIDTH - 1) * DILATION_X + 1;
constexpr int ROW_UNROLL = IS_UNROLLED ? SPAN_Y : 1;

KERNEL depthwise(const Arguments a) {
    if (grid_index() >= a.patches) return;
    const auto [patch, vector] = divide(grid_index(), a.vectors);
    const auto [line, patch_x] = divide(patch, a.patch_columns);
    const auto [image, patch_y] = divide(line, a.patch_rows);
    const int channel = vector * VECTOR, channels = a.vectors.value * VECTOR;
    const int first_y = patch_y * ROWS, first_x = patch_x * COLUMNS;
    const int first_pixel = (image * a.output_height + first_y) * a.output_width + first_x;

    // Calls `visit(sums, place, is_real)` on each pixel.
    float sums[ROWS][COLUMNS][VECTOR] = {};
    const auto each_pixel = [&, channel](auto visit) {
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int c = 0; c < COLUMNS; ++c) {
                const bool is_real = (r == 0 || first_y + r < a.output_height) & (c == 0 || first_x + c < a.output_width);
                visit(sums[r][c], Place{first_pixel, channel, channel, r * a.output_width + c}, is_real);
            }
    };
    const Epilogue& e = a.epilogue;
    // Loaded now and added last, so that no load waits for another.
    Pack<Element, VECTOR> bias{};
    if (e.bias) bias = e.bias.load<VECTOR>(channel);

    const int top = first_y * STRIDE_Y - a.pad_top, left = first_x * STRIDE_X - a.pad_left;
    const int corner = opaque(((image * a.height + top) * a.width + left) * a.x_pitch + channel);
    _Pragma("unroll ROW_UNROLL") for (int down = 0; down < SPAN_Y; down += ROWS == 1 ? DILATION_Y : 1) {
        Pack<float, VECTOR> inputs[SPAN_X];
        UNROLL for (int across = 0; across < SPAN_X; ++across) {
            const bool is_present = inside(top + down, a.height) & inside(left + across, a.width);
            const int index = corner + (down * a.width + across) * a.x_pitch;
            inputs[across] = convert<float>(load_or_zero<VECTOR>(a.x, index, is_present));
        }
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const int reach = down - r * STRIDE_Y, tap_y = reach / DILATION_Y;
            if (reach < 0 || reach % DILATION_Y != 0 || tap_y >= KERNEL_HEIGHT) continue;
            UNROLL for (int tap_x = 0; tap_x < KERNEL_WIDTH; ++tap_x) {
                const auto weight = a.weights.read<VECTOR>((tap_y * KERNEL_WIDTH + tap_x) * channels + channel);
                UNROLL for (int c = 0; c < COLUMNS; ++c)
                    UNROLL for (int v = 0; v < VECTOR; ++v)
                        sums[r][c][v] += inputs[c * STRIDE_X + tap_x * DILATION_X][v] * weight[v];
            }
            UNROLL for (int i = 0; i < COLUMNS * VECTOR; ++i) settle(sums[r][i / VECTOR][i % VECTOR]);
        }
    }

    if (e.z)
        each_pixel([&](float* own, Place at, bool is_real) {
            add_to(own, convert<float>(load_or_zero<VECTOR>(e.z, at.index(e.z_pitch), is_real)));
        });
    each_pixel([&](float* own, Place at, bool is_real) {
        add_to(own, convert<float>(bias));
        if (is_real) finish_and_store<VECTOR>(e, at, own);
    });
}
