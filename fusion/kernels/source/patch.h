// One thread's sums for ROWS x COLUMNS pixels of VECTOR channels, with no matrix instruction. It takes each input
// under the patch once. Each result has the input of its own channel, or if IS_GROUPED, all VECTOR of them.
#pragma once
#include "kernel.h"

constexpr int SPAN_Y = (ROWS - 1) * STRIDE_Y + (KERNEL_HEIGHT - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (COLUMNS - 1) * STRIDE_X + (KERNEL_WIDTH - 1) * DILATION_X + 1;
constexpr int ROW_UNROLL = IS_UNROLLED ? SPAN_Y : 1;

template <class Sum> struct PatchSums {
    Sum sums[ROWS][COLUMNS][VECTOR] = {};

    // As a product and a sum, CDNA's compiler would pair the products, and widen their factors apart.
    static DEVICE float add_product(float sum, float x, float weight) { return fmaf(x, weight, sum); }
    static DEVICE int add_product(int sum, int x, int weight) { return add_short_product(sum, x, weight); }

    // `input(down, across)` and `weight(tap, input's channel)` give VECTOR factors each.
    template <class Input, class Weight> DEVICE void add_window(Input input, Weight weight) {
        _Pragma("unroll ROW_UNROLL") for (int down = 0; down < SPAN_Y; down += ROWS == 1 ? DILATION_Y : 1) {
            Pack<Sum, VECTOR> inputs[SPAN_X];
            UNROLL for (int across = 0; across < SPAN_X; ++across) inputs[across] = input(down, across);
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const int reach = down - r * STRIDE_Y, tap_y = reach / DILATION_Y;
                if (reach < 0 || reach % DILATION_Y != 0 || tap_y >= KERNEL_HEIGHT) continue;
                UNROLL for (int tap_x = 0; tap_x < KERNEL_WIDTH; ++tap_x)
                    UNROLL for (int from = 0; from < (IS_GROUPED ? VECTOR : 1); ++from) {
                        const auto factors = weight(tap_y * KERNEL_WIDTH + tap_x, from);
                        UNROLL for (int c = 0; c < COLUMNS; ++c) {
                            const auto& x = inputs[c * STRIDE_X + tap_x * DILATION_X];
                            UNROLL for (int v = 0; v < VECTOR; ++v)
                                sums[r][c][v] = add_product(sums[r][c][v], x[IS_GROUPED ? from : v], factors[v]);
                        }
                    }
                UNROLL for (int i = 0; i < COLUMNS * VECTOR; ++i) settle(sums[r][i / VECTOR][i % VECTOR]);
            }
        }
    }
};
