// One pass of a merge sort that drops whatever cannot be among a row's first k.
//
// A row is a series of sorted runs, of which only the last may be short. WAYS of them merge into one.
// Each element finds its own place, by counting those before it in the other runs.
#include "walk.h"
#include "generated.h"

struct Arguments {
    Input<Element> x;
    Input<long long> x_indices;  // absent in the first pass, where an element's index is its position
    Output<Element> y;
    Output<long long> y_indices;
    int items, wants_largest;
    Divisor x_row, x_run;  // lengths
    int y_row, y_run;
};

using Value = Computed<Element>;

// A NaN is the largest. Without a total order, two elements could claim one place.
DEVICE bool exceeds(Value a, Value b) { return a > b || (a != a && b == b); }

// How many of a run's elements come before `own`.
DEVICE int count_before(const Arguments& a, int start, int length, Value own, bool loses_ties) {
    const auto beats = [&](Value left, Value right) {
        return a.wants_largest ? exceeds(left, right) : exceeds(right, left);
    };
    int low = 0, high = length;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        const Value other = convert<Value>(a.x[start + middle]);
        if (loses_ties ? !beats(own, other) : beats(other, own)) low = middle + 1;
        else high = middle;
    }
    return low;
}

KERNEL top_k(const Arguments a) {
    if (grid_index() >= a.items) return;
    const int item = grid_index();
    const auto [row, position] = divide(item, a.x_row);
    const auto [run, place_in_run] = divide(position, a.x_run);
    const int merged = run / WAYS, runs = divide(a.x_row.value - 1, a.x_run).quotient + 1;
    const int first = merged * WAYS, end = first + lesser(WAYS, runs - first);
    const Element own = a.x[item];

    int place = place_in_run;
    ROLLED for (int other = first; other < end && place < a.y_run; ++other) {
        if (other == run) continue;
        const int start = other * a.x_run.value, length = lesser(a.x_run.value, a.x_row.value - start);
        place += count_before(a, item - position + start, length, convert<Value>(own), other < run);
    }
    if (place >= a.y_run) return;
    const int destination = row * a.y_row + merged * a.y_run + place;
    a.y.store(destination, own);
    a.y_indices.store(destination, a.x_indices ? a.x_indices[item] : position);
}
