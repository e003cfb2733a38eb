// y = softmax(scores(q k)) v, for a batch of matrices. A block keeps one tile of queries in registers while the
// keys pass by. Each row's softmax is relative to a peak among its scores so far, so no score is ever stored.
//
// The peak is raised only when a weight would grow too large. Until then no weight waits for its neighbours' scores.
//
// When tiles alone cannot fill the chip, the block's waves also share the keys.
#include "arithmetic.h"
#include "walk.h"
#include "wave.h"

// A matrix for each item of the batch.
struct alignas(8) Matrices {
    Input<char> data;  // of the type that the generated code names
    int row_pitch, column_pitch;
    int strides[8];
};

// What the scores are combined with.
struct Mask {
    const Matrices& matrices;
    int start;

    // Keys past the `last` read anything. If IS_WIDE, a row has room for whole accesses.
    template <class T, int N, bool IS_WIDE> DEVICE Pack<T, N> fetch(int query, int key, int last) const {
        const Input<T> data = {reinterpret_cast<const T*>(matrices.data.data)};
        const int row = start + query * matrices.row_pitch;
        if constexpr (IS_WIDE) return data.template load<N>(row + lesser(key, last & -N));
        Pack<T, N> values;
        UNROLL for (int i = 0; i < N; ++i) values[i] = data[row + lesser(key + i, last) * matrices.column_pitch];
        return values;
    }
};

// Defines the tile, and `rescore`, which fetches each of MASKS masks and applies the formula.
#include "generated.h"
#include "attention_tiles.h"

struct Arguments {
    Matrices operands[8];  // q, k, v, y, and the masks
    Output<Element> y;
    Axes axes;
    Input<int> starts;  // [item][operand], for a batch that no strides describe
    Divisor query_tiles, width_tiles;
    int queries, keys, width;
    int are_masks_wide, is_causal;
    int is_guarded;  // whether a row with no softmax gives zeros, and not NaN
    float scale, parameters[8];
};

enum Operand { Q, K, V, Y, FIRST_MASK };

constexpr int WAVE_QUERIES = TILE_QUERIES / QUERY_WAVES, WAVE_KEYS = TILE_KEYS / KEY_WAVES;
constexpr int QUERY_BLOCKS = WAVE_QUERIES / MATRIX_PIXELS, KEY_BLOCKS = WAVE_KEYS / MATRIX_FILTERS;
constexpr int DEPTH_BLOCKS = (DEPTH + MATRIX_FILTERS - 1) / MATRIX_FILTERS, WIDTH_BLOCKS = TILE_WIDTH / MATRIX_FILTERS;
constexpr int BLOCK_CHUNKS = MATRIX_FILTERS / RUN, PIXEL_RUNS = RUNS / Matrix::LANE_PIXELS, OWNERS = QUERY_WAVES * WAVE_SIZE;
constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -3.4028234663852886e38f;
// Weights are scaled by 2^HEADROOM, which cancels. Small ones would be subnormal in float16, and gfx90a drops those.
constexpr float HEADROOM = SAME<Element, f16> ? 5.0f : 0.0f, HEAVIEST = 65504.0f;
// With fewer, the weights' rounding does not average out.
constexpr int FEW_KEYS = 32;

// All that one lane knows of a block of queries.
struct Progress {
    Sums sums[WIDTH_BLOCKS] = {};
    float peaks[Matrix::LANE_PIXELS], totals[Matrix::LANE_PIXELS] = {};

    static DEVICE int pixel_of(int run) { return run / PIXEL_RUNS; }

    // Not minus infinity, from which a masked score would have no distance.
    DEVICE Progress() { UNROLL for (float& peak : peaks) peak = LOWEST; }

    DEVICE void raise(int pixel, float peak) {
        peak = fmaxf(peak, peaks[pixel]);
        const float factor = quick_exp2((peaks[pixel] - peak) * (IS_ONLY_SCALED ? 1.0f : LOG2_E));
        peaks[pixel] = peak;
        totals[pixel] *= factor;
        UNROLL for (int run = 0; run < RUNS; ++run)
            if (pixel_of(run) == pixel)
                UNROLL for (Sums& block : sums) UNROLL for (int n = 0; n < RUN; ++n) block[run][n] *= factor;
    }
    DEVICE void absorb(Progress other) {
        UNROLL for (int pixel = 0; pixel < Matrix::LANE_PIXELS; ++pixel) {
            raise(pixel, other.peaks[pixel]);
            other.raise(pixel, peaks[pixel]);
            totals[pixel] += other.totals[pixel];
        }
        UNROLL for (int j = 0; j < WIDTH_BLOCKS; ++j)
            UNROLL for (int run = 0; run < RUNS; ++run) add_to(sums[j][run].items, other.sums[j][run]);
    }
};

using ProgressChunks = Pack<Chunk, sizeof(Progress) / sizeof(Chunk)>;

union Shared {
    Stage stages[STAGES];
    Chunk progress[KEY_WAVES > 1 ? (KEY_WAVES - 1) * QUERY_BLOCKS * sizeof(Progress) / sizeof(Chunk) * OWNERS : 1];
};

// One wave's share of a tile.
class Wave {
    const Arguments& a;
    const int (&starts)[FIRST_MASK + MASKS];
    int key_wave, first_query, first_key;
    Runs queries[QUERY_BLOCKS][DEPTH_BLOCKS];
    Progress progress[QUERY_BLOCKS];

    DEVICE int query_of(int i, int run) const { return first_query + i * MATRIX_PIXELS + Matrix::pixel_of(run); }
    DEVICE int real_query_of(int i, int run) const { return lesser(query_of(i, run), a.queries - 1); }
    DEVICE int key_of(int j, int run) const { return first_key + j * MATRIX_FILTERS + Matrix::filter_of(run); }

    // Calls `visit(i, j, run)` on each run of BLOCKS blocks along a row.
    template <int BLOCKS, class Visit> static DEVICE void each_run(Visit visit) {
        UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i)
            UNROLL for (int j = 0; j < BLOCKS; ++j) UNROLL for (int run = 0; run < RUNS; ++run) visit(i, j, run);
    }
    // Or AMD's compiler puts off the FMAs until all their operands are loaded, and spills those.
    static DEVICE void settle_all(Sums& sums) {
        if constexpr (MATRIX_CHUNKS == 1 && COPIES_NEED_REGISTERS) {
            UNROLL for (int n = 0; n < RUNS * RUN; ++n) settle(sums[n / RUN][n % RUN]);
            keep_order();
        }
    }

    // These go through one block of keys, the `j`th of the step.
    using Scores = Pack<Sums, QUERY_BLOCKS>;
    struct Weights {
        Runs runs[QUERY_BLOCKS];
        float totals[QUERY_BLOCKS][Matrix::LANE_PIXELS];
    };

    template <class Meanwhile = Idle> DEVICE Scores score(Stage& stage, int j, Meanwhile meanwhile = {}) const {
        Scores scores = {};
        UNROLL for (int chunk = 0; chunk < DEPTH / RUN; chunk += MATRIX_CHUNKS) {
            const auto keys = load_keys(stage, j * MATRIX_FILTERS, key_wave * WAVE_KEYS, chunk);
            if (chunk == 0) meanwhile();
            UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i)
                Matrix::multiply(scores[i], Matrix::as_pixels(queries[i][chunk / BLOCK_CHUNKS], chunk % BLOCK_CHUNKS), keys);
            UNROLL for (Sums& block : scores.items) settle_all(block);
        }
        return scores;
    }

    template <bool IS_WIDE> DEVICE void rescore_block(Scores& scores, int j) const {
        const auto mask = [&](int n) { return Mask{a.operands[FIRST_MASK + n], starts[FIRST_MASK + n]}; };
        each_run<1>([&](int i, int, int run) INLINED {
            rescore<IS_WIDE>(scores[i][run], mask, a.scale, a.parameters, real_query_of(i, run), key_of(j, run), a.keys - 1);
            if constexpr (!IS_WIDE || MASKS > 1) keep_order();  // or all loads are held at once
        });
    }

    DEVICE void hide_keys(Scores& scores, int j) const {
        each_run<1>([&](int i, int, int run) INLINED {
            const int seen = (a.is_causal ? lesser(query_of(i, run) + 1, a.keys) : a.keys) - key_of(j, run);
            UNROLL for (int n = 0; n < RUN; ++n) scores[i][run][n] = n < seen ? scores[i][run][n] : -infinity();
        });
    }

    // If IS_ONLY_SCALED, the scale waits to share an FMA with the peak, which is then in powers of two.
    DEVICE void raise_peaks(const Scores& scores) {
        UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i)
            UNROLL for (int pixel = 0; pixel < Matrix::LANE_PIXELS; ++pixel) {
                float peak = -infinity();
                UNROLL for (int run = 0; run < RUNS; ++run)
                    if (Progress::pixel_of(run) == pixel)
                        UNROLL for (float score : scores[i][run].items) peak = fmaxf(peak, score);
                peak = across_lanes(peak, Matrix::PIXEL_LANES, [](float x, float y) { return fmaxf(x, y); });
                progress[i].raise(pixel, IS_ONLY_SCALED ? peak * (a.scale * LOG2_E) - HEADROOM : peak);
            }
    }

    // If IS_EXACT, the totals are of the weights as they were rounded, which then come to exactly one.
    template <bool IS_EXACT = false> DEVICE Weights weigh(const Scores& scores) const {
        Weights weights;
        each_run<1>([&](int i, int, int run) INLINED {
            const int pixel = Progress::pixel_of(run);
            const float peak = progress[i].peaks[pixel];
            Pack<float, RUN> own = scores[i][run];
            UNROLL for (float& x : own.items)
                x = quick_exp2(IS_ONLY_SCALED ? x * (a.scale * LOG2_E) - peak : (x - peak) * LOG2_E + HEADROOM);
            if constexpr (IS_EXACT) own = convert<float>(convert<Element>(own));
            float total = own[0];
            UNROLL for (int n = 1; n < RUN; ++n) total += own[n];
            weights.totals[i][pixel] = run % PIXEL_RUNS ? weights.totals[i][pixel] + total : total;
            weights.runs[i][run] = bit_cast<Chunk>(convert<Element>(own));
        });
        return weights;
    }

    static DEVICE bool are_too_heavy(const Weights& weights) {
        float most = 0.0f;
        UNROLL for (const auto& block : weights.totals) UNROLL for (float total : block) most = fmaxf(most, total);
        return any_lane(most > HEAVIEST);
    }

    DEVICE void add_values(const Weights& weights, Stage& stage, int j) {
        UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i)
            UNROLL for (int pixel = 0; pixel < Matrix::LANE_PIXELS; ++pixel) progress[i].totals[pixel] += weights.totals[i][pixel];
        UNROLL for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk += MATRIX_CHUNKS) {
            Matrix::Pixels pixels[QUERY_BLOCKS];
            UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i) pixels[i] = Matrix::as_pixels(weights.runs[i], chunk);
            UNROLL for (int n = 0; n < WIDTH_BLOCKS; ++n) {
                const auto values = load_values(stage, n * MATRIX_FILTERS, key_wave * WAVE_KEYS, j * BLOCK_CHUNKS + chunk);
                UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i) Matrix::multiply(progress[i].sums[n], pixels[i], values);
                UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i) settle_all(progress[i].sums[n]);
            }
        }
    }

    // Where products run beside the vector unit, a block is weighed among the products of its neighbours.
    // Masks come from afar, so all of a step's are fetched together.
    template <class Meanwhile> DEVICE void attend(Stage& stage, Meanwhile meanwhile) {
        Scores scores[KEY_BLOCKS] = {score(stage, 0, meanwhile)};
        if constexpr (MASKS > 0) {
            UNROLL for (int j = 1; j < KEY_BLOCKS; ++j) scores[j] = score(stage, j);
            if (!a.are_masks_wide) UNROLL for (int j = 0; j < KEY_BLOCKS; ++j) rescore_block<false>(scores[j], j);
            else UNROLL for (int j = 0; j < KEY_BLOCKS; ++j) rescore_block<true>(scores[j], j);
        }
        const int seen_by_all = a.is_causal ? lesser(first_query, a.keys) : a.keys;
        const bool are_few = SAME<Element, f16> && a.keys < FEW_KEYS;
        Weights weights;
        UNROLL for (int j = 0; j < KEY_BLOCKS; ++j) {
            if constexpr (MASKS == 0 && !IS_ONLY_SCALED) rescore_block<true>(scores[j], j);
            if (first_key + (j + 1) * MATRIX_FILTERS > seen_by_all) hide_keys(scores[j], j);
            if (j == 0 && first_key < TILE_KEYS) raise_peaks(scores[j]);
            if (j > 0) add_values(weights, stage, j - 1);
            if (MASKS == 0 && j + 1 < KEY_BLOCKS) scores[j + 1] = score(stage, j + 1);
            weights = weigh(scores[j]);
            if (are_too_heavy(weights) | are_few) {
                raise_peaks(scores[j]);
                weights = weigh<true>(scores[j]);
            }
        }
        add_values(weights, stage, KEY_BLOCKS - 1);
    }

public:
    DEVICE Wave(const Arguments& a, const int (&starts)[FIRST_MASK + MASKS], int tile_query) : a(a), starts(starts) {
        const int wave = uniform(wave_index());
        key_wave = KEY_WAVES == 1 ? 0 : wave / QUERY_WAVES;
        first_query = tile_query + wave % QUERY_WAVES * WAVE_QUERIES;
        first_key = key_wave * WAVE_KEYS;
    }

    DEVICE bool is_owner() const { return key_wave == 0; }

    DEVICE void load_queries(Input<Element> q) {
        each_run<DEPTH_BLOCKS>([&](int i, int j, int run) INLINED {
            const int column = j * MATRIX_FILTERS + Matrix::filter_of(run);
            const int index = starts[Q] + real_query_of(i, run) * a.operands[Q].row_pitch + column;
            queries[i][j][run] = bit_cast<Chunk>(load_or_zero<RUN>(q, index, DEPTH % MATRIX_FILTERS == 0 || column < DEPTH));
        });
        each_run<DEPTH_BLOCKS>([&](int i, int j, int run) INLINED { queries[i][j][run] = redealt(queries[i][j][run]); });
    }

    // One step of `multiply_steps`.
    template <class Copies = bool, class Meanwhile = Idle>
    DEVICE void multiply(Stage& stage, const Copies& = {}, Meanwhile meanwhile = {}) {
        const int end = a.is_causal ? lesser(first_query + WAVE_QUERIES, a.keys) : a.keys;
        if (first_query < a.queries && first_key < end) attend(stage, meanwhile);
        else meanwhile();
        first_key += TILE_KEYS;
    }

    // The owners take in the other waves' keys, in a fixed order.
    DEVICE void gather_waves(Chunk* lds) {
        constexpr int CHUNKS = sizeof(Progress) / sizeof(Chunk);
        const auto slot = [&](int wave, int i, int n) -> Chunk& {
            return lds[(((wave - 1) * QUERY_BLOCKS + i) * CHUNKS + n) * OWNERS + thread_index() % OWNERS];
        };
        lds_barrier();
        if (!is_owner())
            UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i)
                UNROLL for (int n = 0; n < CHUNKS; ++n) slot(key_wave, i, n) = bit_cast<ProgressChunks>(progress[i])[n];
        lds_barrier();
        if (is_owner())
            UNROLL for (int wave = 1; wave < KEY_WAVES; ++wave)
                UNROLL for (int i = 0; i < QUERY_BLOCKS; ++i) {
                    ProgressChunks other;
                    UNROLL for (int n = 0; n < CHUNKS; ++n) other[n] = slot(wave, i, n);
                    progress[i].absorb(bit_cast<Progress>(other));
                }
    }

    DEVICE void store(int tile_column) {
        UNROLL for (Progress& row : progress)
            UNROLL for (float& total : row.totals)
                total = across_lanes(total, Matrix::PIXEL_LANES, [](float x, float y) { return x + y; });
        each_run<WIDTH_BLOCKS>([&](int i, int j, int run) INLINED {
            const float total = progress[i].totals[Progress::pixel_of(run)], factor = quick_reciprocal(total);
            Pack<float, RUN> y = progress[i].sums[j][run];
            UNROLL for (float& each : y.items) each = a.is_guarded && !(total > 0.0f) ? 0.0f : each * factor;
            const auto stored = bit_cast<Pack<Element, RUN>>(redealt(bit_cast<Chunk>(convert<Element>(y))));
            const int query = query_of(i, run), column = tile_column + j * MATRIX_FILTERS + Matrix::filter_of(run);
            if (query < a.queries && column < a.width) a.y.store(starts[Y] + query * a.operands[Y].row_pitch + column, stored);
        });
    }
};

KERNEL attention(const Arguments a) {
    Shared& shared = block_memory<Shared>();
    // The blocks of one head run together. Its last queries go first, since under a causal mask they take longest.
    const auto [rest, width_tile] = divide(block_index(), a.width_tiles);
    const auto [item, query_tile] = divide(rest, a.query_tiles);
    const int first_query = (a.query_tiles.value - 1 - query_tile) * TILE_QUERIES, first_column = width_tile * TILE_WIDTH;
    const Coordinates at(item, a.axes);
    int starts[FIRST_MASK + MASKS];
    UNROLL for (int n = 0; n < FIRST_MASK + MASKS; ++n)
        starts[n] = a.starts ? a.starts[item * (FIRST_MASK + MASKS) + n] : at.offset(a.operands[n].strides);

    const auto data = [&](Operand n) { return Input<Element>{reinterpret_cast<const Element*>(a.operands[n].data.data)}; };
    KeysAndValues rows = {
        {data(K), starts[K], a.operands[K].row_pitch, DEPTH},
        {data(V), starts[V] + first_column, a.operands[V].row_pitch, a.width - first_column},
        a.is_causal ? lesser(first_query + TILE_QUERIES, a.keys) : a.keys,
    };
    Wave wave(a, starts, first_query);
    const int steps = (rows.end + TILE_KEYS - 1u) / TILE_KEYS;
    multiply_steps(shared.stages, steps, rows, wave, [&]() INLINED { wave.load_queries(data(Q)); });
    if constexpr (KEY_WAVES > 1) wave.gather_waves(shared.progress);
    if (wave.is_owner()) wave.store(first_column);
}
