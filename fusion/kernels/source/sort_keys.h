// Keys that sort as an element does, and then as a tie-break. The highest of a row tells its ArgMax.
#pragma once
#include "kernel.h"

// For an element of 64 bits, which leaves no room in one integer.
struct WideKey { long long order, tie_break; };

DEVICE WideKey sort_key(long long x, int tie_break) { return {x, tie_break}; }
DEVICE long long sort_key(int x, int tie_break) { return x * 0x100000000LL + static_cast<unsigned>(tie_break); }
// A NaN is highest.
DEVICE long long sort_key(float x, int tie_break) {
    const int bits = bit_cast<int>(x);
    return sort_key(x != x ? 0x7fffffff : bits < 0 ? -(bits & 0x7fffffff) : bits, tie_break);
}

DEVICE int tie_break_of(long long key) { return static_cast<int>(key); }
DEVICE int tie_break_of(WideKey key) { return static_cast<int>(key.tie_break); }

template <class Key> DEVICE Key lowest_key() {
    constexpr long long LOWEST = -0x7fffffffffffffffLL - 1;
    if constexpr (SAME<Key, WideKey>) return {LOWEST, LOWEST};
    else return LOWEST;
}

DEVICE WideKey maximum(WideKey a, WideKey b) {
    const bool is_second = b.order > a.order || (b.order == a.order && b.tie_break > a.tie_break);
    return {is_second ? b.order : a.order, is_second ? b.tie_break : a.tie_break};
}

// It sorts the other way round. The lowest integer has no negative.
template <class T> DEVICE auto opposite(T x) { return ~x; }
DEVICE float opposite(float x) { return -x; }
