// AMD's side of portable.h.
#pragma once

#if !defined(EMULATED)
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void

template <class T> struct NativeOf { using type = T; };
template <> struct NativeOf<f16> { using type = _Float16; };
template <class T, int N> using Native = typename NativeOf<T>::type __attribute__((ext_vector_type(N)));

DEVICE float widen(f16 x) { return bit_cast<_Float16>(x); }
DEVICE f16 narrow(float x) { return bit_cast<f16>(static_cast<_Float16>(x)); }
DEVICE Pack<f16, 2> narrow(float x, float y) { return {{narrow(x), narrow(y)}}; }
DEVICE float quick_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
template <class T> DEVICE T load_unchanging(const T* address) { return *address; }

DEVICE char* lds_start() {
    __shared__ Words<16> lds[LDS_BYTES / 16 + (LDS_BYTES == 0)];
    return reinterpret_cast<char*>(lds);
}
#endif

// A copy from global memory to LDS, in two halves so that the block computes while it is under way.
// Here it travels through registers, which can hold only one tile.
constexpr bool COPIES_NEED_REGISTERS = true;

template <int BYTES, bool READ_AGAIN> struct TileCopy {
    Words<BYTES> words;
    bool present;

    // What is not `present` arrives as zeros. `source` is readable either way.
    DEVICE void start(void*, const void* source, bool is_present) {
        words = *static_cast<const Words<BYTES>*>(source);
        present = is_present;
    }
    DEVICE void finish(void* destination) const {
        Words<BYTES> arrived = words;
        if (!present) arrived = {};
        *static_cast<Words<BYTES>*>(destination) = arrived;
    }
};

DEVICE void commit_copies() {}
template <int NEWEST> DEVICE void await_copies_except() {}
