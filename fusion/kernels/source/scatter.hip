// Each output looks for the updates that name it, in a list that is sorted by their places.
//
// So one thread takes all of an output's updates, in their order: there is no race and no atomic, and an
// index out of range is one that nobody looks for.
#include "arithmetic.h"
#include "walk.h"
#include "generated.h"

struct Arguments {
    Input<Element> x, updates;
    Input<int> places;        // lists, each ascending
    Input<long long> owners;  // the update that has each of those places
    Output<Element> y;
    Axes axes;
    int items, is_wide;
    int count, update_step;  // of a list's updates
    int x_strides[8], y_strides[8], update_strides[8], place_strides[8], list_strides[8];
};

// The first of a list's entries that lies beyond `place`.
DEVICE int first_beyond(const Arguments& a, int list, int place) {
    int low = list, high = list + a.count;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (a.places[middle] <= place) low = middle + 1;
        else high = middle;
    }
    return low;
}

// An output's updates, by their entries in its list.
template <int N> struct Updates {
    Input<Element> data;
    Input<long long> owners;
    int start, step;

    DEVICE Pack<Element, N> operator[](int entry) const {
        return data.load<N>(start + static_cast<int>(owners[entry]) * step);
    }
};

template <int N> DEVICE auto combined(Pack<Element, N> own, Updates<N> updates, int first, int end) {
    auto totals = convert<Computed<Element>>(own);
    for (int entry = first; entry < end; ++entry) {
        const auto values = convert<Computed<Element>>(updates[entry]);
        UNROLL for (int i = 0; i < N; ++i) totals[i] = combine(totals[i], values[i]);
    }
    UNROLL for (int i = 0; i < N; ++i) totals[i] = finish(totals[i], end - first + 1);
    return convert<Element>(totals);
}

// Rounded down. The sum may overflow, so quotients and remainders are added apart.
template <class T, int N> DEVICE auto whole_mean(Pack<T, N> own, Updates<N> updates, int first, int end) {
    const int count = end - first + 1;
    Pack<T, N> means{};
    Pack<long long, N> rests{};
    ROLLED for (int entry = first; entry <= end; ++entry) {
        const auto values = entry < end ? updates[entry] : own;
        UNROLL for (int i = 0; i < N; ++i) means[i] += values[i] / count, rests[i] += values[i] % count;
    }
    UNROLL for (int i = 0; i < N; ++i) means[i] += (rests[i] - (rests[i] < 0 ? count - 1 : 0)) / count;
    return means;
}

template <int N> DEVICE void scatter_vector(const Arguments& a) {
    const Coordinates at(grid_index(), a.axes);
    const int list = at.offset(a.list_strides), place = at.offset(a.place_strides);
    const Updates<N> updates{a.updates, a.owners, at.offset(a.update_strides), a.update_step};
    auto values = a.x.load<N>(at.offset(a.x_strides));
    const int end = first_beyond(a, list, place);
    if (end > list && a.places[end - 1] == place) {
        if constexpr (REPLACES) values = updates[end - 1];
        else if constexpr (IS_WHOLE_MEAN) values = whole_mean(values, updates, first_beyond(a, list, place - 1), end);
        else values = combined(values, updates, first_beyond(a, list, place - 1), end);
    }
    a.y.store(at.offset(a.y_strides), values);
}

KERNEL scatter(const Arguments a) {
    if (grid_index() >= a.items) return;
    if (a.is_wide) scatter_vector<VECTOR>(a);
    else scatter_vector<1>(a);
}
