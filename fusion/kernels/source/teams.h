// A block as teams of threads, each of which shares the elements of one row.
#pragma once
#include "walk.h"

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

    DEVICE explicit Member(const Teams& teams) : size(teams.size), spacing(1 << teams.member_shift) {
        const int per_block = THREADS / size;
        const unsigned wanted = block_index() * per_block + (thread_index() >> teams.team_shift & (per_block - 1));
        rank = thread_index() >> teams.member_shift & (size - 1);
        has_row = wanted < teams.rows;
        row = has_row ? wanted : teams.rows - 1;
    }

    // Gives each member the combination of all members' values, in a fixed order. Each round joins four.
    template <class T, class Combine> DEVICE T pool(T own, T* lds, Combine combine) const {
        if (size == 1) return own;
        barrier();
        lds[thread_index()] = own;
        for (int left = size; left > 1;) {
            const int next = left >= 4 ? left / 4 : 1;
            barrier();
            if (rank < next) {
                UNROLL for (int i = 1; i < 4; ++i)
                    if (i * next < left) own = combine(own, lds[thread_index() + i * next * spacing]);
                lds[thread_index()] = own;
            }
            left = next;
        }
        barrier();
        return lds[thread_index() - rank * spacing];
    }
};
