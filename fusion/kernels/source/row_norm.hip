// Softmax and layer normalization. A team of threads holds a row in its registers, and so reads it once for its
// centre (the maximum or the mean), its spread about that, and the result. Only what does not fit is read again.
//
// A transformer's rows take microseconds, most of it in setting out. So their variant knows their COUNT, which is else 0.
#include "arithmetic.h"
#include "teams.h"
#include "generated.h"

// Their types are those that the generated code names.
struct alignas(8) Rows {
    Input<char> data;
    int step;  // from one access to the next
    int strides[8];
};
struct alignas(8) Results {
    Output<char> data;
    int step;
    int strides[8];
};

// sum = x + addend; y = normalized(sum) * scale + bias; moved = y + offset. All but x and y are optional.
struct Arguments {
    Rows x, addend, scale, bias, offset;
    Results y, sum, moved;
    Output<float> centres, factors;  // optional, with one value per row
    Teams teams;
    int is_wide, count;
    float epsilon;
    int statistic_strides[8];
};

DEVICE int count_of(const Arguments& a) { return COUNT ? COUNT : a.count; }

constexpr int BATCH = 4;  // accesses that a thread makes or skips together

template <class T, int N> struct Row {
    Input<T> data;
    int start, step;

    DEVICE Row(const Rows& rows, const Coordinates& at)
        : data{reinterpret_cast<const T*>(rows.data.data)}, start(at.offset(rows.strides)), step(COUNT ? N : rows.step) {}
    DEVICE Pack<T, N> operator[](int index) const { return data.template load<N>(start + index * step); }
};

template <class T, int N> struct ResultRow {
    Output<T> data;
    int start, step;

    DEVICE ResultRow(const Results& rows, const Coordinates& at)
        : data{reinterpret_cast<T*>(rows.data.data)}, start(at.offset(rows.strides)), step(COUNT ? N : rows.step) {}
    DEVICE void store(int index, const Pack<float, N>& values) const { data.store(start + index * step, values); }
};

// One member's share of a row, in accesses of N elements. The first HELD stay in registers.
template <int N, int HELD> class Share {
    const Member& member;
    const Row<Element, N> x;
    const Row<Addend, N> addend;
    unsigned length;
    Pack<float, N> held[HELD];

    static DEVICE Pack<float, N> summed(const Pack<Element, N>& x, const Pack<Addend, N>& addend) {
        Pack<float, N> sum = convert<float>(x);
        if constexpr (HAS_ADDEND) add_to(sum.items, convert<float>(addend));
        return sum;
    }

public:
    // What goes with each held access. Nothing waits for these loads yet.
    template <class T> DEVICE auto alongside(const Row<T, N>& row, bool is_present) const {
        Pack<Pack<T, N>, HELD> loaded{};
        UNROLL for (int slot = 0; slot < HELD; ++slot)
            if (is_present && (slot < BATCH || slot / BATCH * BATCH * member.size < length))
                loaded[slot] = row[lesser<unsigned>(member.rank + slot * member.size, length - 1)];
        return loaded;
    }

    DEVICE Share(const Arguments& a, const Member& member, const Coordinates& at)
        : member(member), x(a.x, at), addend(a.addend, at), length(count_of(a) / N) {
        const auto xs = alongside(x, length > 0);
        const auto addends = alongside(addend, HAS_ADDEND && length > 0);
        UNROLL for (int slot = 0; slot < HELD; ++slot) held[slot] = summed(xs[slot], addends[slot]);
    }

    // Calls `visit(values, index, slot)` on each access. The slot is -1 for one that is not held.
    template <class Visit> DEVICE void each(Visit visit) {
        UNROLL for (int slot = 0; slot < HELD; ++slot)
            if (member.rank + slot * member.size < length) visit(held[slot], member.rank + slot * member.size, slot);
        ROLLED for (unsigned first = member.rank + HELD * member.size; first < length; first += BATCH * member.size) {
            Pack<float, N> values[BATCH];
            UNROLL for (int b = 0; b < BATCH; ++b) {
                const int index = lesser(first + b * member.size, length - 1);
                values[b] = summed(x[index], HAS_ADDEND ? addend[index] : Pack<Addend, N>{});
            }
            UNROLL for (int b = 0; b < BATCH; ++b)
                if (first + b * member.size < length) visit(values[b], first + b * member.size, -1);
        }
    }

    // `lift` may change a held value.
    template <class Lift, class Combine> DEVICE float fold(float own, Lift lift, Combine combine) {
        each([&](Pack<float, N>& values, int, int) INLINED {
            UNROLL for (int i = 0; i < N; ++i) own = combine(own, lift(values[i]));
        });
        return member.pool(own, block_memory<float[THREADS]>(), combine);
    }
};

struct Add { DEVICE float operator()(float left, float right) const { return left + right; } };
struct Same { DEVICE float operator()(float value) const { return value; } };

template <int N, int HELD> DEVICE void softmax(const Arguments& a, const Member& member, const Coordinates& at) {
    Share<N, HELD> share(a, member, at);
    // A NaN is passed over here, and reaches the sum.
    const float peak = share.fold(-infinity(), Same{}, [](float left, float right) { return fmaxf(left, right); });
    float factor;
    if constexpr (IS_LOG) {
        // The maximum's own 1 stays out of a logarithm's sum, where it would round the small terms away.
        const float sum = share.fold(0.0f, [&](float value) { return value == peak ? 0.0f : expf(value - peak); }, Add{});
        factor = log1pf(sum + (share.fold(0.0f, [&](float value) { return value == peak; }, Add{}) - 1.0f));
    } else {
        factor = 1.0f / share.fold(0.0f, [&](float& value) { return value = exponential<Result>(value - peak); }, Add{});
    }
    if (!member.has_row) return;
    const ResultRow<Result, N> y(a.y, at);
    share.each([&](Pack<float, N> values, int index, int slot) INLINED {
        UNROLL for (float& value : values.items)
            value = IS_LOG ? value - peak - factor : (slot < 0 ? exponential<Result>(value - peak) : value) * factor;
        y.store(index, values);
    });
}

template <int N, int HELD> DEVICE void normalize(const Arguments& a, const Member& member, const Coordinates& at) {
    Share<N, HELD> share(a, member, at);
    const Row<Weight, N> scale(a.scale, at), bias(a.bias, at);
    // Where registers allow, the weights come while the row does.
    constexpr bool ARE_EARLY = sizeof(Weight) * N == 16;
    const auto scales = share.alongside(scale, ARE_EARLY && HAS_SCALE && count_of(a));
    const auto biases = share.alongside(bias, ARE_EARLY && HAS_BIAS && count_of(a));

    const float centre = IS_CENTRED ? share.fold(0.0f, Same{}, Add{}) / count_of(a) : 0.0f;
    const float squares = share.fold(0.0f, [&](float value) { return (value - centre) * (value - centre); }, Add{});
    const float factor = rsqrtf(squares * (1.0f / count_of(a)) + a.epsilon);
    if (!member.has_row) return;

    if (!COUNT && a.centres && member.rank == 0) a.centres.store(at.offset(a.statistic_strides), centre);
    if (!COUNT && a.factors && member.rank == 0) a.factors.store(at.offset(a.statistic_strides), factor);
    const Row<Offset, N> offset(a.offset, at);
    const ResultRow<Result, N> y(a.y, at), moved(a.moved, at);
    const ResultRow<Sum, N> sum(a.sum, at);
    share.each([&](Pack<float, N> values, int index, int slot) INLINED {
        if constexpr (HAS_SUM) sum.store(index, values);
        UNROLL for (float& value : values.items) value = (value - centre) * factor;
        if constexpr (HAS_SCALE) {
            const auto weights = convert<float>(ARE_EARLY && slot >= 0 ? scales[slot] : scale[index]);
            UNROLL for (int i = 0; i < N; ++i) values[i] *= weights[i];
        }
        if constexpr (HAS_BIAS) add_to(values.items, convert<float>(ARE_EARLY && slot >= 0 ? biases[slot] : bias[index]));
        y.store(index, values);
        if constexpr (HAS_OFFSET) {
            add_to(values.items, convert<float>(offset[index]));
            moved.store(index, values);
        }
    });
}

template <int N, int HELD> DEVICE void run_rows(const Arguments& a) {
    const Member member = COUNT ? Member(a.teams.rows, TEAM_SIZE, 0, TEAM_SHIFT) : Member(a.teams);
    const Coordinates at(member.row, a.teams.axes, MOST_AXES);
    if constexpr (IS_SOFTMAX) softmax<N, HELD>(a, member, at);
    else normalize<N, HELD>(a, member, at);
}

KERNEL row_norm(const Arguments a) {
    if (COUNT || a.is_wide) run_rows<VECTOR, HELD_VECTORS>(a);
    else run_rows<1, HELD_ELEMENTS>(a);
}
