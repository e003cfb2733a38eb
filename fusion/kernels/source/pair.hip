// Two 1x1 layers in a row, as where one residual block ends and the next begins. A block has some pixels, whose inputs
// stay in the LDS, and takes the channels between the layers a slab at a time:
//
//     x, shortcut --first, + Z--> slab --prologue, second--> sums
//
// If it KEEPS_FIRST it also stores each slab, which it never reads again. The next slab's Z is loaded meanwhile.
#include "kernel.h"
#include "generated.h"
#include "epilogue.h"
#include "block_gemm.h"
#include "prologue.h"

struct Arguments {
    Epilogue first, second;
    Input<Element> x, shortcut_x, weights;  // the last as one Stage after another, filled up with zeros
    Prologue prologue;
    int pixels, inputs, shortcut_inputs, channels, filters, x_pitch, last_block;
    int image_stride, line_stride, pixel_stride;  // in the shortcut's input, from one result to the next
    Divisor height, width;
};

constexpr int SLAB_CHUNKS = SLAB / TERMS, PANEL_DEPTH = TILE_CHUNKS * TERMS, PANELS = MAIN_PANELS + SHORTCUT_PANELS;
constexpr int NUMBERS = HAS_PROLOGUE ? 3 : 1;  // for each channel: the bias, and the prologue's scale and shift

using FirstSums = TileSums<TILE_PIXELS, SLAB, TILE_CHUNKS, PIXEL_WAVES, FILTER_WAVES, 1>;
using SecondSums = TileSums<TILE_PIXELS, TILE_FILTERS, SLAB_CHUNKS, PIXEL_WAVES, FILTER_WAVES, 1>;

// A slab's weights.
struct Stage { Chunk first[PANELS][SLAB * TILE_CHUNKS], second[TILE_FILTERS * SLAB_CHUNKS]; };

struct Shared {
    Stage stages[STAGES];
    Chunk x[PANELS][TILE_PIXELS * TILE_CHUNKS], slab[TILE_PIXELS * SLAB_CHUNKS];
    Pack<float, RUN> numbers[NUMBERS][MOST_CHANNELS / RUN];
};

template <int CHUNKS> struct Panel {
    static constexpr bool HAS_FILTERS = true;
    Chunk *pixel_rows, *filter_rows;

    DEVICE Swizzled<CHUNKS> pixels(int first) const { return {pixel_rows + first * CHUNKS}; }
    DEVICE Swizzled<CHUNKS> filters(int first) const { return {filter_rows + first * CHUNKS}; }
};

class Inputs {
    using Loader = TileLoader<TILE_PIXELS, TILE_CHUNKS, TERMS, TileCopy<Element, TERMS, false>>;
    Loader panels[PANELS];

public:
    DEVICE Inputs(const Arguments& a, int first_pixel, Shared& shared) {
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i) {
            const int pixel = real_row(first_pixel + Loader::row(i), a.pixels);
            const auto [line, across] = divide(pixel, a.width);
            const auto [image, down] = divide(line, a.height);
            const int strided = image * a.image_stride + down * a.line_stride + across * a.pixel_stride;
            UNROLL for (int n = 0; n < PANELS; ++n) {
                const int depth = (n < MAIN_PANELS ? n : n - MAIN_PANELS) * PANEL_DEPTH + Loader::depth(0);
                if (n < MAIN_PANELS) panels[n].start({shared.x[n]}, i, 0, a.x, pixel * a.x_pitch, depth, depth < a.inputs);
                else panels[n].start({shared.x[n]}, i, 0, a.shortcut_x, strided, depth, depth < a.shortcut_inputs);
            }
        }
    }
    DEVICE void finish(Shared& shared) const { UNROLL for (int n = 0; n < PANELS; ++n) panels[n].finish({shared.x[n]}); }
};

// What `multiply_steps` loads from.
class Weights {
    using FirstLoader = TileLoader<SLAB, TILE_CHUNKS, TERMS>;
    using SecondLoader = TileLoader<TILE_FILTERS, SLAB_CHUNKS, TERMS>;
    const Arguments& a;
    int channel = 0;

    // Dealing only moves bits, so all of a thread's loads lie a constant from its first.
    template <int CHUNKS, class Loader> DEVICE void start(Loader& loader, Stage& stage, int first) const {
        constexpr int PER_CHANNEL = sizeof(Stage) / sizeof(Element) / SLAB;
        const int own = channel * PER_CHANNEL + dealt_filter(Loader::row(0)) * CHUNKS * TERMS + Loader::depth(0);
        const bool is_present = !COPIES_NEED_REGISTERS || channel < a.channels;  // Only those loops overrun.
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i)
            loader.start({reinterpret_cast<Chunk*>(&stage) + first}, i, 0, a.weights, 0,
                         own + (first + dealt_filter(i * Loader::ROW_STEP) * CHUNKS) * TERMS, is_present);
    }

public:
    struct Copies {
        FirstLoader first[PANELS];
        SecondLoader second;

        DEVICE void finish(Stage& stage) const {
            UNROLL for (int n = 0; n < PANELS; ++n) first[n].finish({stage.first[n]});
            second.finish({stage.second});
        }
    };

    DEVICE explicit Weights(const Arguments& a) : a(a) {}

    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        UNROLL for (int n = 0; n < PANELS; ++n) start<TILE_CHUNKS>(copies.first[n], stage, n * SLAB * TILE_CHUNKS);
        start<SLAB_CHUNKS>(copies.second, stage, PANELS * SLAB * TILE_CHUNKS);
        channel += SLAB;
        return copies;
    }
};

// What `multiply_steps` multiplies with.
class Layers {
    const Arguments& a;
    Shared& shared;
    const int first_pixel;
    int channel = 0;
    LoadOrZero<Element, RUN> z[FirstSums::COUNT / RUN];

    DEVICE Place place(int pixel, int filter) const { return {lesser(first_pixel + pixel, a.pixels - 1), filter, filter}; }

    DEVICE void load_z(FirstSums& tile, int first_channel) {
        const Input<Element> source = a.first.z ? a.first.z : a.x;
        tile.each_vector<RUN, 1>(0, first_channel, [&](float*, int pixel, int filter, Slot slot) INLINED {
            z[slot.ordinal].start(source, 0, place(pixel, filter).index(a.first.z_pitch), a.first.z && filter < a.channels);
        });
    }

    DEVICE void hand_on(const float* sums, int pixel, int own_filter) const {
        const int filter = lesser(channel + own_filter, a.channels - RUN);
        const Place at = place(pixel, filter);
        auto y = convert<Element>(Finisher<FirstEnding, RUN>(a.first, filter)(sums, at));
        const bool is_real = channel + own_filter < a.channels;
        if constexpr (KEEPS_FIRST) a.first.y.store_if(is_real & (first_pixel + pixel < a.pixels), at.index(a.first.y_pitch), y);
        if constexpr (HAS_PROLOGUE) {
            const auto scale = shared.numbers[NUMBERS / 2][filter / RUN], shift = shared.numbers[NUMBERS - 1][filter / RUN];
            auto x = convert<float>(y);
            UNROLL for (int i = 0; i < RUN; ++i)
                x[i] = prepared(fmaf(x[i], scale[i], shift[i]), a.prologue.parameters[0], a.prologue.parameters[1]);
            y = convert<Element>(x);
        }
        Swizzled<SLAB_CHUNKS>{shared.slab}.at(0, pixel, own_filter / RUN) = is_real ? bit_cast<Chunk>(y) : Chunk{};
    }

public:
    SecondSums second;

    DEVICE Layers(const Arguments& a, Shared& shared, int first_pixel) : a(a), shared(shared), first_pixel(first_pixel) {}

    DEVICE void begin() {
        FirstSums none;
        load_z(none, 0);
        UNROLL for (int first = 0; first < MOST_CHANNELS / RUN; first += THREADS) {
            const int run = first + thread_index(), own = lesser(run * RUN, a.channels - RUN);
            Pack<float, RUN> numbers[NUMBERS] = {bias_of<RUN>(a.first, a.weights, own)};
            UNROLL for (int n = 1; n < NUMBERS; ++n) numbers[n] = (n == 1 ? a.prologue.scale : a.prologue.shift).load<RUN>(own);
            UNROLL for (int n = 0; n < NUMBERS; ++n)
                if (run < MOST_CHANNELS / RUN) shared.numbers[n][run] = numbers[n];
        }
        second.seed<OUTPUT_VECTOR>(0, [&](int filter) {
            return bias_of<OUTPUT_VECTOR>(a.second, a.weights, lesser(filter, a.filters - OUTPUT_VECTOR));
        });
    }

    template <class Copies = bool, class Meanwhile = Idle>
    DEVICE void multiply(Stage& stage, const Copies& = {}, Meanwhile meanwhile = {}) {
        FirstSums first;
        first.seed<RUN>(channel, [&](int filter) { return shared.numbers[0][filter / RUN]; });
        UNROLL for (int n = 0; n < PANELS; ++n) {
            Panel<TILE_CHUNKS> panel = {shared.x[n], stage.first[n]};
            first.multiply(panel, false, [&]() INLINED { if (n == 0) meanwhile(); });
            if constexpr (MATRIX_CHUNKS > 1 && WAVE_SIZE == 32 && COPIES_NEED_REGISTERS) first.settle_sums();
        }
        first.each_vector<RUN, 1>(0, 0, [&](float* sums, int, int, Slot slot) INLINED {
            add_to(sums, convert<float>(bit_cast<Pack<Element, RUN>>(z[slot.ordinal].result())));
        });
        load_z(first, channel + SLAB);
        keep_order();
        first.each_vector<RUN, 1>(0, 0, [&](float* sums, int pixel, int filter, Slot) INLINED { hand_on(sums, pixel, filter); });
        lds_barrier();
        Panel<SLAB_CHUNKS> slab = {shared.slab, stage.second};
        second.multiply(slab);
        channel += SLAB;
    }

    DEVICE void store() {
        second.each_vector<OUTPUT_VECTOR, 1>(0, 0, [&](float* sums, int pixel, int filter, Slot) INLINED {
            const bool is_real = (first_pixel + pixel < a.pixels) & (filter < a.filters);
            finish_and_store<OUTPUT_VECTOR>(a.second, place(pixel, lesser(filter, a.filters - OUTPUT_VECTOR)), sums, is_real);
        });
    }
};

KERNEL pair(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    const int first_pixel = block_in_order(a.last_block) * TILE_PIXELS;
    const Inputs inputs(a, first_pixel, shared);
    Weights weights(a);
    Layers layers(a, shared, first_pixel);
    multiply_steps(shared.stages, (a.channels + SLAB - 1u) / SLAB, weights, layers, [&]() INLINED {
        layers.begin();
        inputs.finish(shared);
    });
    layers.store();
}
