// A block as teams of threads, each of which shares the elements of one row.
#pragma once
#include "walk.h"
#include "wave.h"

struct alignas(8) Teams {
    Axes axes;  // that tell the rows apart
    int rows;
    int size;  // a power of two
    int member_shift, team_shift;  // the bits of a thread's index; one is zero, so that loads coalesce
};

// A team past the last row repeats it, since every thread must reach the barriers.
struct Member {
    int size, rank, spacing, row;
    bool has_row;

    DEVICE Member(int rows, int size, int member_shift, int team_shift) : size(size), spacing(1 << member_shift) {
        const int per_block = THREADS / size;
        const unsigned wanted = block_index() * per_block + (thread_index() >> team_shift & (per_block - 1));
        rank = thread_index() >> member_shift & (size - 1);
        has_row = wanted < rows;
        row = has_row ? wanted : rows - 1;
    }
    DEVICE explicit Member(const Teams& teams) : Member(teams.rows, teams.size, teams.member_shift, teams.team_shift) {}

    // Gives each member that `wants` it the combination of all members' values, in one order on every chip.
    template <class T, class Combine> DEVICE T pool(T own, T* lds, Combine combine, bool wants = true) const {
        const int member_bits = (size - 1) * spacing, far_bits = member_bits & ~31;
        own = across_lanes<32>(own, member_bits, combine);
        if (!far_bits) return own;
        barrier();
        if (!(thread_index() & member_bits & 31)) lds[thread_index()] = own;
        barrier();
        if (!wants) return own;
        const int first = thread_index() & ~member_bits, step = far_bits & -far_bits;
        own = lds[first];
        UNROLL for (int i = 1; i < THREADS / 32; ++i)
            if (i * step <= far_bits) own = combine(own, lds[first + i * step]);
        return own;
    }
};
