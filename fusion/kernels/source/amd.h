// AMD's side of portable.h.
#pragma once

#if !defined(EMULATED)
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2) void

template <class T> struct NativeOf { using type = T; };
template <> struct NativeOf<f16> { using type = _Float16; };
template <class T, int N> using Native = typename NativeOf<T>::type __attribute__((ext_vector_type(N)));

DEVICE float widen(f16 x) { return bit_cast<_Float16>(x); }
DEVICE f16 narrow(float x) { return bit_cast<f16>(static_cast<_Float16>(x)); }
DEVICE Pack<f16, 2> narrow(float x, float y) { return {{narrow(x), narrow(y)}}; }
DEVICE float quick_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
// Each wave waits for its own stores. On CDNA 2 and later a barrier does not, nor does another wave's atomic.
DEVICE void publish_stores() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }
DEVICE int count_arrival(int* counter) {
    return __hip_atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}
// Has `x` computed by here. The compiler would put off a whole window's sums, and spill their inputs.
DEVICE void settle(float& x) { asm volatile("" : "+v"(x)); }
template <class T> DEVICE T load_unchanging(const T* address) { return *address; }

DEVICE char* lds_start() {
    __shared__ Words<16> lds[LDS_BYTES / 16 + (LDS_BYTES == 0)];
    return reinterpret_cast<char*>(lds);
}
#endif

// Comparisons, since fmaxf and fminf would swallow a NaN.
DEVICE float at_least(float x, float low) { return x < low ? low : x; }
DEVICE float at_most(float x, float high) { return x > high ? high : x; }

// Unrolled further, a register tile's loads are all moved to the front and spill.
constexpr int REGISTER_TILE_UNROLL = 1;

// Whatever `index` is when not present. A branch would make each load wait for the one before.
template <int N, class Buffer> DEVICE auto load_or_zero(Buffer source, int index, bool is_present) {
    const auto loaded = source.template load<N>(is_present ? index : 0);
    auto words = bit_cast<Words<sizeof loaded>>(loaded);
    if (!is_present) words = decltype(words){};
    return bit_cast<decltype(loaded)>(words);
}

// A copy from global memory to LDS, in two halves so that the block computes while it is under way.
// Here it travels through registers, which can hold only one tile.
constexpr bool COPIES_NEED_REGISTERS = true;

template <class T, int N, bool READ_AGAIN> struct TileCopy {
    using Payload = Words<N * sizeof(T)>;
    Payload words;
    int present;

    // What is not present arrives as zeros, whatever `index` is.
    template <class Buffer> DEVICE void start(void*, Buffer source, int index, bool is_present) {
        words = bit_cast<Payload>(source.template load<N>(is_present ? index : 0));
        present = is_present;
    }
    DEVICE void finish(void* destination) const {
        Payload arrived = words;
        if (!present) arrived = Payload{};
        *static_cast<Payload*>(destination) = arrived;
    }
};

DEVICE void commit_copies() {}
template <int NEWEST> DEVICE void await_copies_except() {}
