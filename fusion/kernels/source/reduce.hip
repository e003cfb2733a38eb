// Reduces each row of a tensor to one value. A row is any evenly spaced run of elements.
//
// Vectors lie along the rows, or across neighbouring rows, as memory has them. Where the rows are too
// few to fill the chip, the blocks along the grid's y share them. The order of the sums is fixed.
#include "arithmetic.h"
#include "quantize.h"
#include "sort_keys.h"
#include "teams.h"
#include "generated.h"

struct Arguments {
    Input<Element> x;
    Input<float> centres;  // laid out as y; subtracted first, if IS_CENTRED
    Output<Result> y;
    Output<Partial> partials;
    Output<int> arrivals;
    Teams teams;
    int is_across, is_along;
    int count;         // of a row's elements
    int length, step;  // of a row, in accesses
    int splits;
    int x_strides[8], y_strides[8];
    float parameters[4];
};

constexpr int BATCH = 8;  // loads that a thread has in flight

template <int N> using Partials = Pack<Partial, N>;

template <int N> DEVICE Partials<N> combine_each(Partials<N> a, const Partials<N>& b) {
    UNROLL for (int i = 0; i < N; ++i) a[i] = combine(a[i], b[i]);
    return a;
}

// An access holds ROWS rows, or RUN elements of one.
template <int ROWS, int RUN>
DEVICE Partials<ROWS> reduce_share(const Arguments& a, const Member& member, int start, int place) {
    Pack<float, ROWS> centres{};
    if constexpr (IS_CENTRED) centres = a.centres.load<ROWS>(place);
    auto own = repeated<Partial, ROWS>(neutral());
    const unsigned stride = member.size * a.splits;
    ROLLED for (unsigned first = blockIdx.y * member.size + member.rank; first < a.length; first += BATCH * stride) {
        Pack<Element, ROWS * RUN> loaded[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b)
            loaded[b] = a.x.load<ROWS * RUN>(start + lesser<unsigned>(first + b * stride, a.length - 1) * a.step);
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const unsigned index = first + b * stride;
            UNROLL for (int i = 0; i < ROWS * RUN; ++i) {
                auto value = convert<Computed<Element>>(loaded[b][i]);
                if constexpr (IS_CENTRED) value -= centres[i % ROWS];
                auto& partial = own[i % ROWS];
                partial = index < a.length ? combine(partial, lift(value, index * RUN + i % RUN)) : partial;
            }
        }
    }
    return own;
}

template <int ROWS, int RUN> DEVICE void reduce_rows(const Arguments& a) {
    struct Shared {
        Partials<ROWS> shares[THREADS];
        int is_last;
    };
    Shared& shared = block_memory<Shared>();
    const auto join = [](const Partials<ROWS>& left, const Partials<ROWS>& right) {
        return combine_each<ROWS>(left, right);
    };
    const Member member(a.teams);
    const Coordinates at(member.row, a.teams.axes);
    const int place = at.offset(a.y_strides);
    const bool is_writer = member.has_row && member.rank == 0;

    auto total = reduce_share<ROWS, RUN>(a, member, at.offset(a.x_strides), place);
    total = member.pool(total, shared.shares, join, is_writer);
    if (a.splits > 1) {
        const auto index = [&](int split) { return (split * a.teams.rows + member.row) * ROWS; };
        if (is_writer) a.partials.store(index(blockIdx.y), total);
        if (!arrives_last(a.arrivals, block_index(), a.splits, shared.is_last)) return;
        total = repeated<Partial, ROWS>(neutral());
        for (int split = member.rank; split < a.splits; split += member.size)
            total = join(total, a.partials.load<ROWS>(index(split)));
        total = member.pool(total, shared.shares, join, is_writer);
    }
    Pack<Computed<Result>, ROWS> results;
    UNROLL for (int i = 0; i < ROWS; ++i) results[i] = finish(total[i], a.count, a.parameters);
    if (is_writer) a.y.store(place, results);
}

KERNEL reduce(const Arguments a) {
    if (a.is_across) reduce_rows<VECTOR, 1>(a);
    else if (a.is_along) reduce_rows<1, VECTOR>(a);
    else reduce_rows<1, 1>(a);
}
