// Attention's keys and values on their way to LDS. A head is cut into panels, whose rows can be swizzled.
#pragma once
#include "block_gemm.h"

constexpr int PANEL = PANEL_CHUNKS * RUN;
constexpr int KEY_PANELS = (DEPTH + PANEL - 1) / PANEL, VALUE_PANELS = (TILE_WIDTH + PANEL - 1) / PANEL;

struct Stage { Chunk keys[KEY_PANELS][TILE_KEYS * PANEL_CHUNKS], values[VALUE_PANELS][TILE_KEYS * PANEL_CHUNKS]; };

// Where a block's keys or values lie. What is past their end reads as zeros.
struct Source {
    Input<Element> data;
    int start, pitch, columns;
};

// One panel, with a key in each row of LDS, dealt as filters are.
class PanelLoader {
    using Loader = TileLoader<TILE_KEYS, PANEL_CHUNKS, RUN, TileCopy<Element, RUN, false>>;
    Loader loader;

    static DEVICE int key_in_row(int row) { return row / 32 * 32 + Matrix::filter_in_row(row % 32); }

public:
    DEVICE void start(Chunk* panel, int first_column, const Source& source, int first_key, int keys) {
        const int column = first_column + Loader::depth(0), own = key_in_row(Loader::row(0));
        const int offset = opaque(1u * own * source.pitch + column);
        UNROLL for (int i = 0; i < Loader::OWN_ROWS; ++i) {
            // Dealing only moves bits, so this part is the same in all lanes.
            const int further = first_key + key_in_row(i * THREADS / PANEL_CHUNKS);
            const bool is_present = (own < keys - further) & (column < source.columns);
            loader.start({panel}, i, 0, source.data, source.start, offset + 1u * further * source.pitch, is_present);
        }
    }
    DEVICE void finish(Chunk* panel) const { loader.finish({panel}); }
};

#if defined(MATRIX_MMA)
// ldmatrix transposes as it reads.
using ValueLoader = PanelLoader;

DEVICE Matrix::Filters load_values(Stage& stage, int column, int wave_key, int chunk) {
    const Swizzled<PANEL_CHUNKS> tile = {stage.values[column / PANEL] + wave_key * PANEL_CHUNKS};
    return Matrix::load_filters_across(tile, chunk * RUN, column % PANEL / RUN);
}
// Between a run as it lies in memory, and as it meets operands that are not dealt.
DEVICE Chunk redealt(Chunk run) { return Matrix::redealt(run); }

#else
// One panel, with a column in each row of LDS. A thread loads one chunk of neighbouring keys, and transposes them.
class ValueLoader {
    static constexpr int OWN_KEYS = TILE_KEYS * PANEL_CHUNKS / THREADS, GROUPS = TILE_KEYS / OWN_KEYS;
    static_assert(OWN_KEYS >= 1 && OWN_KEYS <= RUN);
    LoadOrZero<Element, RUN> loads[OWN_KEYS];

    // Four lanes load as one. More along a key would meet in the banks.
    static DEVICE int own_column() { return (thread_index() % 4 + thread_index() / (4 * GROUPS) * 4) * RUN; }
    static DEVICE int own_key() { return thread_index() / 4 % GROUPS * OWN_KEYS; }
    static DEVICE int row_of(int column) {
        int row = column / 32 * 32;
        UNROLL for (int bit = 1; bit < 32; bit *= 2) row += column & Matrix::filter_in_row(bit) ? bit : 0;
        return row;
    }
    DEVICE void store(Chunk* panel) const {
        UNROLL for (int n = 0; n < RUN; ++n) {
            Pack<Element, OWN_KEYS> terms;
            UNROLL for (int i = 0; i < OWN_KEYS; ++i) terms[i] = bit_cast<Pack<Element, RUN>>(loads[i].result())[n];
            const int row = row_of(own_column()) + row_of(n);
            Chunk& chunk = Swizzled<TILE_KEYS / RUN>{panel}.at(row_of(n) / 8 * 8, row - row_of(n) / 8 * 8, own_key() / RUN);
            reinterpret_cast<Words<sizeof terms>*>(&chunk)[own_key() % RUN / OWN_KEYS] = bit_cast<Words<sizeof terms>>(terms);
        }
    }

public:
    DEVICE void start(Chunk* panel, int first_column, const Source& source, int first_key, int keys) {
        const int column = first_column + own_column(), offset = opaque(1u * own_key() * source.pitch + column);
        UNROLL for (int i = 0; i < OWN_KEYS; ++i) {
            const bool is_present = (own_key() < keys - first_key - i) & (column < source.columns);
            loads[i].start(source.data, source.start, offset + 1u * (first_key + i) * source.pitch, is_present);
        }
        if constexpr (!COPIES_NEED_REGISTERS) store(panel);
    }
    DEVICE void finish(Chunk* panel) const {
        if constexpr (COPIES_NEED_REGISTERS) store(panel);
    }
};

DEVICE Matrix::Filters load_values(Stage& stage, int column, int wave_key, int chunk) {
    const Swizzled<TILE_KEYS / RUN> tile = {stage.values[column / PANEL]};
    return Matrix::load_filters(tile, column % PANEL, wave_key / RUN + chunk);
}
DEVICE Chunk redealt(Chunk run) { return run; }
#endif

DEVICE Matrix::Filters load_keys(Stage& stage, int key, int wave_key, int chunk) {
    const Swizzled<PANEL_CHUNKS> tile = {stage.keys[chunk / PANEL_CHUNKS] + wave_key * PANEL_CHUNKS};
    return Matrix::load_filters(tile, key, chunk % PANEL_CHUNKS);
}

struct Copies {
    PanelLoader keys[KEY_PANELS];
    ValueLoader values[VALUE_PANELS];

    DEVICE void finish(Stage& stage) const {
        UNROLL for (int i = 0; i < KEY_PANELS; ++i) keys[i].finish(stage.keys[i]);
        UNROLL for (int i = 0; i < VALUE_PANELS; ++i) values[i].finish(stage.values[i]);
    }
};

struct KeysAndValues {
    Source keys, values;
    int end, next = 0;

    DEVICE Copies load_next(Stage& stage) {
        Copies copies;
        UNROLL for (int i = 0; i < KEY_PANELS; ++i) copies.keys[i].start(stage.keys[i], i * PANEL, keys, next, end);
        UNROLL for (int i = 0; i < VALUE_PANELS; ++i)
            copies.values[i].start(stage.values[i], i * PANEL, values, next, end);
        next += TILE_KEYS;
        return copies;
    }
};
