// The running sums of each row. A team takes a row in tiles, of which each member has RUN neighbours.
//
// Where the rows are too few to fill the chip, the blocks along the grid's y take a stretch each. A first
// launch, with no `y`, then leaves the total of each stretch. The order of the sums is fixed.
#include "teams.h"
#include "generated.h"

struct Arguments {
    Input<Element> x;
    Output<Element> y;
    Output<Sum> totals;  // by stretch and row
    Teams teams;
    int is_wide;
    int length, stretch;
    int x_step, y_step;
    int x_strides[8], y_strides[8];
};

using Run = Pack<Sum, RUN>;

// Positions count in the direction of the sums. This is where the first in memory of `count` of them lies.
DEVICE int index_of(const Arguments& a, unsigned position, int count = 1) {
    return IS_REVERSED ? a.length - count - position : position;
}

DEVICE Run in_order(const Run& run) {
    Run ordered;
    UNROLL for (int i = 0; i < RUN; ++i) ordered[i] = run[IS_REVERSED ? RUN - 1 - i : i];
    return ordered;
}

// Zeros follow the row's end.
DEVICE Run load_run(const Arguments& a, int start, unsigned first) {
    if (a.is_wide)
        return in_order(convert<Sum>(load_or_zero<RUN>(a.x, start + index_of(a, first, RUN), first < a.length)));
    Run run;
    UNROLL for (int i = 0; i < RUN; ++i)
        run[i] = convert<Sum>(load_or_zero<1>(a.x, start + index_of(a, first + i) * a.x_step, first + i < a.length)[0]);
    return run;
}

DEVICE void store_run(const Arguments& a, int start, unsigned first, const Run& run) {
    if (a.is_wide) {
        if (first < a.length) a.y.store(start + index_of(a, first, RUN), in_order(run));
    } else {
        UNROLL for (int i = 0; i < RUN; ++i)
            if (first + i < a.length) a.y.store(start + index_of(a, first + i) * a.y_step, run[i]);
    }
}

struct Shares { Sum before, all; };

// The sums of `own` over the earlier members, and over all.
DEVICE Shares scan_members(const Member& member, Sum own, Sum* lds) {
    const int self = thread_index();
    for (int distance = 1;; distance *= 2) {
        barrier();
        lds[self] = own;
        barrier();
        if (distance == member.size) break;
        if (member.rank >= distance) own += lds[self - distance * member.spacing];
    }
    const int last = self + (member.size - 1 - member.rank) * member.spacing;
    return {member.rank ? lds[self - member.spacing] : Sum(0), lds[last]};
}

KERNEL scan(const Arguments a) {
    Sum* lds = block_memory<Sum[THREADS]>();
    const Member member(a.teams);
    const Coordinates at(member.row, a.teams.axes);
    const int from = at.offset(a.x_strides), to = at.offset(a.y_strides);
    const unsigned begin = blockIdx.y * a.stretch, end = lesser<unsigned>(begin + a.stretch, a.length);
    const int tile = member.size * RUN, place = member.rank * RUN;

    Sum carry = 0;
    if (!a.y) {
        for (unsigned first = begin + place; first < end; first += tile) {
            const Run run = load_run(a, from, first);
            UNROLL for (int i = 0; i < RUN; ++i) carry += run[i];
        }
        carry = scan_members(member, carry, lds).all;
        if (member.has_row && member.rank == 0) a.totals.store(blockIdx.y * a.teams.rows + member.row, carry);
        return;
    }
    if (blockIdx.y) {
        for (int earlier = member.rank; earlier < blockIdx.y; earlier += member.size)
            carry += a.totals.load<1>(earlier * a.teams.rows + member.row)[0];
        carry = scan_members(member, carry, lds).all;
    }
    ROLLED for (unsigned first = begin; first < end; first += tile) {
        Run run = load_run(a, from, first + place);
        UNROLL for (int i = 1; i < RUN; ++i) run[i] += run[i - 1];
        const auto [before, all] = scan_members(member, run[RUN - 1], lds);
        Run sums;
        UNROLL for (int i = 0; i < RUN; ++i)
            sums[i] = carry + before + (i < IS_EXCLUSIVE ? Sum(0) : run[i - IS_EXCLUSIVE]);
        if (member.has_row) store_run(a, to, first + place, sums);
        carry += all;
    }
}
