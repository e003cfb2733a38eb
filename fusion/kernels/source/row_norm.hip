// Softmax and layer normalization. A team of threads passes over a row three times: for its centre (the
// maximum or the mean), for its spread about that, and to write it. The later passes hit the cache.
#include "arithmetic.h"
#include "teams.h"
#include "generated.h"

struct alignas(8) Rows {
    Input<Element> data;
    int step;  // from one access to the next
    int strides[8];
};

struct Arguments {
    Rows x, scale, bias;
    Output<Element> y;
    Output<float> centres, factors;  // optional, with one value per row
    Teams teams;
    int is_wide, count, y_step;
    float epsilon;
    int y_strides[8], statistic_strides[8];
};

constexpr int BATCH = 4;  // loads that a thread has in flight

template <int N> struct Row {
    Input<Element> data;
    int start, step;

    DEVICE Row(const Rows& rows, const Coordinates& at)
        : data(rows.data), start(at.offset(rows.strides)), step(rows.step) {}
    DEVICE Pack<float, N> operator[](int index) const { return data.template read<N>(start + index * step); }

    // Calls `visit(values, index)` on each access of this member's share.
    template <class Visit> DEVICE void each(const Member& member, unsigned length, Visit visit) const {
        ROLLED for (unsigned first = member.rank; first < length; first += BATCH * member.size) {
            Pack<float, N> values[BATCH];
            UNROLL for (int b = 0; b < BATCH; ++b) values[b] = (*this)[lesser(first + b * member.size, length - 1)];
            UNROLL for (int b = 0; b < BATCH; ++b)
                if (first + b * member.size < length) visit(values[b], first + b * member.size);
        }
    }

    template <class Lift, class Combine>
    DEVICE float fold(const Member& member, int length, float own, Lift lift, Combine combine) const {
        each(member, length, [&](const Pack<float, N>& values, int) {
            UNROLL for (int i = 0; i < N; ++i) own = combine(own, lift(values[i]));
        });
        return member.pool(own, block_memory<float[THREADS]>(), combine);
    }
};

template <int N> DEVICE void normalize_rows(const Arguments& a) {
    const Member member(a.teams);
    const Coordinates at(member.row, a.teams.axes);
    const Row<N> x(a.x, at), scale(a.scale, at), bias(a.bias, at);
    const int length = a.count / N;
    const auto same = [](float value) { return value; };
    const auto add = [](float left, float right) { return left + right; };

    float centre = 0.0f, factor;
    if constexpr (IS_SOFTMAX) {
        const auto larger = [](float left, float right) { return maximum(left, right); };
        centre = x.fold(member, length, -infinity(), same, larger);
        // The maximum's own 1 stays out of a logarithm's sum, where it would round the small terms away.
        const auto weight = [&](float value) { return IS_LOG && value == centre ? 0.0f : expf(value - centre); };
        const auto is_maximum = [&](float value) { return value == centre ? 1.0f : 0.0f; };
        const float sum = x.fold(member, length, 0.0f, weight, add);
        if constexpr (IS_LOG) factor = log1pf(sum + (x.fold(member, length, 0.0f, is_maximum, add) - 1.0f));
        else factor = 1.0f / sum;
    } else {
        if constexpr (IS_CENTRED) centre = x.fold(member, length, 0.0f, same, add) / a.count;
        const auto squared = [&](float value) { return (value - centre) * (value - centre); };
        const float sum = x.fold(member, length, 0.0f, squared, add);
        factor = 1.0f / sqrtf(sum / a.count + a.epsilon);
    }
    if (!member.has_row) return;

    if (a.centres && member.rank == 0) a.centres.store(at.offset(a.statistic_strides), centre);
    if (a.factors && member.rank == 0) a.factors.store(at.offset(a.statistic_strides), factor);
    const int place = at.offset(a.y_strides);
    x.each(member, length, [&](Pack<float, N> values, int index) {
        if constexpr (IS_SOFTMAX) {
            UNROLL for (int i = 0; i < N; ++i)
                values[i] = IS_LOG ? values[i] - centre - factor : expf(values[i] - centre) * factor;
        } else {
            const auto scales = scale[index], biases = bias.data ? bias[index] : Pack<float, N>{};
            UNROLL for (int i = 0; i < N; ++i) values[i] = (values[i] - centre) * factor * scales[i] + biases[i];
        }
        a.y.store(place + index * a.y_step, values);
    });
}

KERNEL row_norm(const Arguments a) {
    if (a.is_wide) normalize_rows<VECTOR>(a);
    else normalize_rows<1>(a);
}
