// The parts of a product that one block computes: tiles on their way to LDS, and sums in registers.
// Where rows come from, and where sums go, is up to the kernel.
#pragma once
#include "matrix.h"

// One step's rows on their way to LDS. A thread moves the same chunk of several rows, in pieces of VECTOR elements.
template <int ROWS, int CHUNKS, int VECTOR, class Copy = TileCopy<Element, VECTOR, true>, class Tile = Swizzled<CHUNKS>>
class TileLoader {
public:
    static constexpr int ROW_STEP = THREADS / CHUNKS, OWN_ROWS = (ROWS + ROW_STEP - 1) / ROW_STEP, PIECES = TERMS / VECTOR;
    static_assert(ROW_STEP % 8 == 0);
    static DEVICE int row(int i) { return i * ROW_STEP + thread_index() / CHUNKS; }
    // Within a step.
    static DEVICE int depth(int piece) { return chunk() * TERMS + piece * VECTOR; }

    // From `source[start + offset]`, or zeros. `start` must lie in the tensor even then.
    template <class Source>
    DEVICE void start(Tile tile, int i, int piece, const Source& source, int start, int offset, bool is_present) {
        if constexpr (COPIES_NEED_REGISTERS) is_present &= has(i);
        else if (!has(i)) return;
        copies[i][piece].start(slot(tile, i, piece), source, start, offset, is_present);
    }
    DEVICE void finish(Tile tile) const {
        UNROLL for (int i = 0; i < OWN_ROWS; ++i)
            UNROLL for (int piece = 0; piece < PIECES; ++piece)
                if (has(i)) copies[i][piece].finish(slot(tile, i, piece));
    }
    // With `change(chunk, i)` in the place of each chunk.
    template <class Change> DEVICE void finish(Tile tile, Change change) const {
        static_assert(PIECES == 1);
        UNROLL for (int i = 0; i < OWN_ROWS; ++i)
            if (has(i)) *static_cast<Chunk*>(slot(tile, i, 0)) = change(copies[i][0].arrived(slot(tile, i, 0)), i);
    }

private:
    Copy copies[OWN_ROWS][PIECES];

    static DEVICE bool has(int i) { return (i + 1) * ROW_STEP <= ROWS || row(i) < ROWS; }
    static DEVICE int chunk() { return thread_index() % CHUNKS; }
    static DEVICE void* slot(Tile tile, int i, int piece) {
        return reinterpret_cast<Element*>(&tile.at(i * ROW_STEP, row(0), chunk())) + piece * VECTOR;
    }
};

// The row that is read for one that may be past the end, and whose sums are then never stored. Copies that bypass the
// first cache would queue for a single row at its bank of the second, so they are spread over the first rows.
DEVICE int real_row(int row, int rows) {
    if constexpr (COPIES_NEED_REGISTERS) return lesser(row, rows - 1);
    else return row < rows ? row : row & ((1 << (31 - __clz(rows))) - 1);
}

// The filter that belongs in a row of a tile, counted from the tile's first.
DEVICE int dealt_filter(int row) { return row - row % MATRIX_FILTERS + Matrix::filter_in_row(row % MATRIX_FILTERS); }

// One step's filters, where waves differ only in depth. No other wave wants them, so they skip the LDS: a lane
// loads the very chunks that it gives to an MFMA, which are those of row `lane % 16`.
template <int ROWS, int CHUNKS, int VECTOR> class DirectLoader {
    static constexpr int CHUNK_PIECES = TERMS / VECTOR, OWN_CHUNKS = CHUNKS * 16 / THREADS;
    LoadOrZero<Element, VECTOR> loads[ROWS / 16][OWN_CHUNKS * CHUNK_PIECES];

public:
    static constexpr int OWN_ROWS = ROWS / 16, PIECES = OWN_CHUNKS * CHUNK_PIECES;
    static DEVICE int row(int i) { return i * 16 + lane_index() % 16; }
    static DEVICE int depth(int piece) {
        const int chunk = (wave_index() * OWN_CHUNKS + piece / CHUNK_PIECES) * MATRIX_CHUNKS + lane_index() / 16;
        return chunk * TERMS + piece % CHUNK_PIECES * VECTOR;
    }

    DEVICE void start(Swizzled<CHUNKS>, int i, int piece, Input<Element> source, int start, int offset, bool is_present) {
        loads[i][piece].start(source, start, offset, is_present);
    }
    DEVICE void finish(Swizzled<CHUNKS>) const {}

    // For the wave's `round`th product along the depth.
    DEVICE Matrix::Filters filters(int first, int round) const {
        Words<VECTOR * sizeof(Element)> pieces[2][CHUNK_PIECES];
        UNROLL for (int i = 0; i < 2; ++i)
            UNROLL for (int n = 0; n < CHUNK_PIECES; ++n)
                pieces[i][n] = loads[first / 16 + i][round * CHUNK_PIECES + n].result();
        return bit_cast<Matrix::Filters>(pieces);
    }
};

// One step's operands, in LDS. FILTERS is 0 if they skip it.
template <int PIXELS, int FILTERS, int CHUNKS> struct TileStage {
    static constexpr bool HAS_FILTERS = FILTERS > 0;
    Chunk chunks[(PIXELS + FILTERS) * CHUNKS];
    DEVICE Swizzled<CHUNKS> pixels(int first = 0) { return {chunks + first * CHUNKS}; }
    DEVICE Swizzled<CHUNKS> filters(int first = 0) { return pixels(PIXELS + first); }
};

struct Idle { DEVICE void operator()() const {} };

// Where a sum lies among a lane's: its blocks of pixels and of filters, its place in their product, and its vector's among all.
struct Slot { int i, j, n, ordinal; };

// Each JOINED blocks of filters take turns by runs, so that a lane's runs in them lie side by side. It takes two
// runs of bytes to fill a store. This gives the first filter of the run that starts at `first` in its block.
template <int JOINED> DEVICE int joined_run(int block, int first) {
    return block / JOINED * JOINED * MATRIX_FILTERS + first * JOINED + block % JOINED * RUN;
}

// What a wave does with each pair of blocks.
template <int PIXEL_BLOCKS, int FILTER_BLOCKS> struct PlainProducts {
    DEVICE void add(Sums& sums, int, int, const Matrix::Pixels& pixels, const Matrix::Filters& filters) {
        Matrix::multiply(sums, pixels, filters);
    }
};

// One wave's share of a tile. Partial sums are added in a fixed order, so results repeat exactly.
template <int PIXELS, int FILTERS, int CHUNKS, int PIXEL_WAVES, int FILTER_WAVES, int DEPTH_WAVES,
          template <int, int> class Products = PlainProducts>
class TileSums : public Products<PIXELS / PIXEL_WAVES / MATRIX_PIXELS, FILTERS / FILTER_WAVES / MATRIX_FILTERS> {
    static constexpr int WAVE_PIXELS = PIXELS / PIXEL_WAVES, WAVE_FILTERS = FILTERS / FILTER_WAVES;
    static constexpr int WAVE_CHUNKS = CHUNKS / DEPTH_WAVES;
    static constexpr int PIXEL_BLOCKS = WAVE_PIXELS / MATRIX_PIXELS, FILTER_BLOCKS = WAVE_FILTERS / MATRIX_FILTERS;
    static constexpr int OWNERS = PIXEL_WAVES * FILTER_WAVES * WAVE_SIZE;  // the threads that end up with the sums
    static_assert(WAVE_CHUNKS % MATRIX_CHUNKS == 0 && THREADS == OWNERS * DEPTH_WAVES);
    static constexpr int QUADS = PIXEL_BLOCKS * FILTER_BLOCKS * RUNS * RUN / 4;
    Sums sums[PIXEL_BLOCKS][FILTER_BLOCKS] = {};

    static DEVICE int first_filter() { return wave_index() % FILTER_WAVES * WAVE_FILTERS; }
    static DEVICE int depth_wave() { return DEPTH_WAVES == 1 ? 0 : thread_index() / OWNERS; }

    // Calls `visit(sums, index)` on each four sums; `index` places them in a tile's worth of such quads.
    template <class Visit> DEVICE void each_quad(Visit visit) {
        UNROLL for (int q = 0; q < QUADS; ++q) {
            const int run = q * 4 / RUN, block = run / RUNS;
            visit(&sums[block / FILTER_BLOCKS][block % FILTER_BLOCKS][run % RUNS][q * 4 % RUN],
                  q * OWNERS + thread_index() % OWNERS);
        }
    }
    static DEVICE Pack<Sum, 4> quad(const Sum* first) { return {{first[0], first[1], first[2], first[3]}}; }

public:
    static constexpr int COUNT = QUADS * 4;  // of a lane's sums
    static DEVICE int first_pixel() { return wave_index() / FILTER_WAVES % PIXEL_WAVES * WAVE_PIXELS; }
    static DEVICE bool is_owner() { return depth_wave() == 0; }

    // Calls `visit(sums, pixel, filter, slot)` on each N sums, for a tile that starts at these.
    template <int N, int JOINED, class Visit> DEVICE void each_vector(int tile_pixel, int tile_filter, Visit visit) {
        constexpr int BLOCKS = N > RUN ? N / RUN : 1, PART = N / BLOCKS;
        static_assert(FILTER_BLOCKS % JOINED == 0 && JOINED % BLOCKS == 0);
        UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i)
            UNROLL for (int j = 0; j < FILTER_BLOCKS; j += BLOCKS)
                UNROLL for (int n = 0; n < RUNS * RUN; n += PART) {
                    const int pixel = tile_pixel + first_pixel() + i * MATRIX_PIXELS + Matrix::pixel_of(n / RUN);
                    const int run = joined_run<JOINED>(j, Matrix::filter_of(n / RUN));
                    const int ordinal = ((i * FILTER_BLOCKS + j) / BLOCKS * RUNS * RUN + n) / PART;
                    Sum own[N];
                    UNROLL for (int k = 0; k < N; ++k) own[k] = sums[i][j + k / PART][n / RUN][n % RUN + k % PART];
                    visit(own, pixel, tile_filter + first_filter() + run + n % RUN, Slot{i, j, n, ordinal});
                    UNROLL for (int k = 0; k < N; ++k) sums[i][j + k / PART][n / RUN][n % RUN + k % PART] = own[k];
                }
    }

    // Starts each pixel's sums at `first(filter)`, which gives N of them and is called once for each.
    template <int N, int JOINED = 1, class First> DEVICE void seed(int tile_filter, First first) {
        constexpr int DISTINCT = RUNS * RUN / Matrix::LANE_PIXELS, PART = N / JOINED;
        each_vector<N, JOINED>(0, tile_filter, [&](Sum* own, int, int filter, Slot slot) INLINED {
            if (slot.i == 0 && slot.n < DISTINCT) {
                const auto loaded = first(filter);
                UNROLL for (int k = 0; k < N; ++k) own[k] = loaded[k];
            } else {
                UNROLL for (int k = 0; k < N; ++k)
                    own[k] = sums[0][slot.j + k / PART][slot.n % DISTINCT / RUN][slot.n % RUN + k % PART];
            }
        });
    }

    // `copies` are the step's own, and needed only if its filters skip the LDS.
    // `meanwhile()` runs while the first operands come from there.
    template <class Stage, class Copies = bool, class Meanwhile = Idle>
    DEVICE void multiply(Stage& stage, const Copies& copies = {}, Meanwhile meanwhile = {}) {
        UNROLL for (int offset = 0; offset < WAVE_CHUNKS; offset += MATRIX_CHUNKS) {
            int chunk = depth_wave() * WAVE_CHUNKS + offset;
            // GCN has too few registers to keep each chunk's addresses from step to step.
            if constexpr (MATRIX_CHUNKS == 1 && WAVE_SIZE == 64) settle(chunk);
            Matrix::Filters filters[FILTER_BLOCKS];
            UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j) {
                const int first = j * MATRIX_FILTERS;
                if constexpr (Stage::HAS_FILTERS) filters[j] = Matrix::load_filters(stage.filters(first_filter()), first, chunk);
                else filters[j] = copies.filters.filters(first, offset / MATRIX_CHUNKS);
            }
            UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i) {
                const auto pixels = Matrix::load_pixels(stage.pixels(first_pixel()), i * MATRIX_PIXELS, chunk);
                if (offset == 0 && i == 0) meanwhile();
                UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j) this->add(sums[i][j], i, j, pixels, filters[j]);
            }
            if constexpr (MATRIX_CHUNKS == 1 && COPIES_NEED_REGISTERS) settle_sums();
        }
    }

    // Or AMD's compiler puts off the products until all their operands are loaded, and spills those.
    DEVICE void settle_sums() {
        keep_order();
        each_quad([](Sum* own, int) { UNROLL for (int n = 0; n < 4; ++n) settle(own[n]); });
    }

    // What one product along the depth takes from the LDS, for a loop that loads it a round ahead.
    static constexpr int ROUNDS = WAVE_CHUNKS / MATRIX_CHUNKS;
    struct Operands {
        Matrix::Pixels pixels[PIXEL_BLOCKS];
        Matrix::Filters filters[FILTER_BLOCKS];
    };
    template <class Stage> static DEVICE Operands operands_of(Stage& stage, int round) {
        const int chunk = depth_wave() * WAVE_CHUNKS + round * MATRIX_CHUNKS;
        Operands operands;
        UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j)
            operands.filters[j] = Matrix::load_filters(stage.filters(first_filter()), j * MATRIX_FILTERS, chunk);
        UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i)
            operands.pixels[i] = Matrix::load_pixels(stage.pixels(first_pixel()), i * MATRIX_PIXELS, chunk);
        return operands;
    }
    DEVICE void add_product(const Operands& operands) {
        UNROLL for (int i = 0; i < PIXEL_BLOCKS; ++i)
            UNROLL for (int j = 0; j < FILTER_BLOCKS; ++j)
                this->add(sums[i][j], i, j, operands.pixels[i], operands.filters[j]);
    }

    // LDS for the sums of all waves but the owners. As chunks they move whole, and meet no conflict.
    using WaveSums = Chunk[DEPTH_WAVES > 1 ? (DEPTH_WAVES - 1) * PIXELS * FILTERS / 4 : 1];

    DEVICE void gather_waves(WaveSums& wave_sums) {
        if constexpr (DEPTH_WAVES == 1) return;
        const auto slot = [&](int wave, int q) -> Chunk& { return wave_sums[(wave - 1) * QUADS * OWNERS + q]; };
        lds_barrier();
        if (!is_owner()) each_quad([&](Sum* own, int q) { slot(depth_wave(), q) = bit_cast<Chunk>(quad(own)); });
        lds_barrier();
        if (is_owner())
            UNROLL for (int wave = 1; wave < DEPTH_WAVES; ++wave)
                each_quad([&](Sum* own, int q) { add_to(own, bit_cast<Pack<Sum, 4>>(Chunk(slot(wave, q)))); });
    }

    // True in the one block of a tile whose owners are left with the whole sums.
    template <class Arguments> DEVICE bool gather_blocks(const Arguments& a, int& flag) {
        const int splits = a.splits;
        if (splits == 1) return true;
        const auto index = [&](int split, int q) { return ((block_index() * splits + split) * QUADS * OWNERS + q) * 4; };
        if (is_owner()) each_quad([&](Sum* own, int q) { a.partial_sums.store(index(blockIdx.y, q), quad(own)); });
        if (!arrives_last(a.arrivals, block_index(), splits, flag)) return false;
        if (is_owner()) {
            *this = {};
            for (int split = 0; split < splits; ++split)
                each_quad([&](Sum* own, int q) { add_to(own, a.partial_sums.template load<4>(index(split, q))); });
        }
        return true;
    }
};

// Rows that change what they copy have a `finish` of their own, which gets each step in turn once it has arrived.
template <class Rows, class Stage>
constexpr bool CHANGES = requires(Rows& rows, Stage& stage) { rows.finish(rows.load_next(stage), stage); };

template <class Rows, class Copies, class Stage> DEVICE void finish_step(Rows& rows, const Copies& copies, Stage& stage) {
    if constexpr (CHANGES<Rows, Stage>) rows.finish(copies, stage);
    else copies.finish(stage);
}
// Where copies bypass the registers, there is nothing to remember of them.
template <int NEWER, class Rows, class Stage> DEVICE void await_step(Rows& rows, Stage& stage) {
    await_copies_except<NEWER>();
    if constexpr (CHANGES<Rows, Stage>) rows.finish({}, stage);
    lds_barrier();
}

// As `multiply_steps`, where the whole depth is one step.
template <class Stage, class Rows, class Sums, class Meanwhile>
DEVICE void multiply_once(Stage& stage, Rows& rows, Sums& sums, Meanwhile meanwhile) {
    const auto copies = rows.load_next(stage);
    commit_copies();
    meanwhile();
    await_copies_except<0>();
    finish_step(rows, copies, stage);
    lds_barrier();
    sums.multiply(stage);
}

// The main loop: `sums.multiply` for each of `steps` steps, at least one, while later ones are loaded.
//
// `rows.load_next(stage)` starts a step's copies, and returns what has `finish(stage)` to complete them. It may be
// called twice more than there are steps, and must then read nothing. `meanwhile()` runs during the first load.
template <class Stage, int STAGES, class Rows, class Sums, class Meanwhile>
DEVICE void multiply_steps(Stage (&stages)[STAGES], int steps, Rows& rows, Sums& sums, Meanwhile meanwhile) {
    if constexpr (COPIES_NEED_REGISTERS && STAGES == 1) {
        // The registers are the only other buffer. That takes a second barrier, but steps may be twice as deep.
        auto next = rows.load_next(stages[0]);
        meanwhile();
        ROLLED do {
            const auto current = next;
            finish_step(rows, current, stages[0]);
            lds_barrier();
            next = rows.load_next(stages[0]);
            keep_order();
            sums.multiply(stages[0], current);
            keep_order();
            lds_barrier();
        } while (--steps > 0);
    } else if constexpr (COPIES_NEED_REGISTERS) {
        // One step is multiplied, the next goes from the registers to LDS, and the one after that is loaded.
        static_assert(STAGES == 2);
        const auto first = rows.load_next(stages[0]);
        constexpr bool IS_ROOMY = sizeof sums + 2 * sizeof first <= 112 * 4;  // in registers, for `meanwhile` too
        if constexpr (!IS_ROOMY) meanwhile();
        auto next = rows.load_next(stages[1]);
        if constexpr (IS_ROOMY) meanwhile();
        finish_step(rows, first, stages[0]);
        int current = 0;
        ROLLED do {
            lds_barrier();
            finish_step(rows, next, stages[current ^ 1]);
            next = rows.load_next(stages[current]);
            keep_order();  // or the products sink below the wait for these loads
            sums.multiply(stages[current]);
            keep_order();
            current ^= 1;
        } while (--steps > 0);
    } else {
        UNROLL for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
            if (ahead == 0 || ahead < steps) rows.load_next(stages[ahead]);
            commit_copies();
        }
        meanwhile();
        int current = 0, vacant = STAGES - 1;
        ROLLED for (; steps > 0; --steps) {
            await_step<STAGES - 2>(rows, stages[current]);
            sums.multiply(stages[current], false, [&]() INLINED {
                if (steps >= STAGES) rows.load_next(stages[vacant]);
                commit_copies();
            });
            vacant = current;
            current = current + 1 == STAGES ? 0 : current + 1;
        }
    }
}

template <bool IS_ONE_STEP, class Stage, int STAGES, class Rows, class Sums, class Meanwhile>
DEVICE void multiply_all(Stage (&stages)[STAGES], int steps, Rows& rows, Sums& sums, Meanwhile meanwhile) {
    if constexpr (IS_ONE_STEP) multiply_once(stages[0], rows, sums, meanwhile);
    else multiply_steps(stages, steps, rows, sums, meanwhile);
}

// As `multiply_steps`, where copies bypass the registers. Those then have room for the next round's operands, so
// that a wave has products to issue while it waits at the barrier, and for the LDS after it.
template <class Stage, int STAGES, class Rows, class Sums, class Meanwhile>
DEVICE void multiply_steps_ahead(Stage (&stages)[STAGES], int steps, Rows& rows, Sums& sums, Meanwhile meanwhile) {
    UNROLL for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
        if (ahead == 0 || ahead < steps) rows.load_next(stages[ahead]);
        commit_copies();
    }
    meanwhile();
    await_step<STAGES - 2>(rows, stages[0]);
    auto next = Sums::operands_of(stages[0], 0);
    int current = 0, vacant = STAGES - 1;
    ROLLED for (; steps > 0; --steps) {
        UNROLL for (int round = 0; round < Sums::ROUNDS; ++round) {
            const auto operands = next;
            if (round + 1 < Sums::ROUNDS) next = Sums::operands_of(stages[current], round + 1);
            if (round == 0) {
                if (steps >= STAGES) rows.load_next(stages[vacant]);
                commit_copies();
            }
            if (round + 1 == Sums::ROUNDS) {
                vacant = current;
                current = current + 1 == STAGES ? 0 : current + 1;
                await_step<STAGES - 2>(rows, stages[current]);
                next = Sums::operands_of(stages[current], 0);
            }
            sums.add_product(operands);
        }
    }
}
