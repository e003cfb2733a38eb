// Depthwise convolutions and narrow groups, on floats.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "depthwise.h"

KERNEL depthwise(const Arguments a) {
    if (grid_index() >= a.patches) return;
    const Epilogue& e = a.epilogue;
    Patch patch(a, grid_index());
    // Loaded now and added last, so that no load waits for another.
    Pack<Element, VECTOR> bias{};
    if (e.bias) bias = e.bias.load<VECTOR>(patch.channel);
    patch.convolve([&](int index, bool is_present) { return convert<float>(load_or_zero<VECTOR>(a.x, index, is_present)); },
                   [&](int index) { return a.weights.read<VECTOR>(index); });
    if (e.z)
        patch.each_pixel([&](float* own, Place at, bool is_real) {
            add_to(own, convert<float>(load_or_zero<VECTOR>(e.z, at.index(e.z_pitch), is_real)));
        });
    patch.each_pixel([&](float* own, Place at, bool is_real) {
        add_to(own, convert<float>(bias));
        if (is_real) finish_and_store<VECTOR>(e, at, own);
    });
}
