// What differs between AMD and NVIDIA. The emulator supplies each vendor's built-ins on the host,
// so it takes the same branches as the chip that it models.
#pragma once

#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda so large that it would be called
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#if defined(VENDOR_AMD) && !defined(__device__)  // unless the compiler brought its own
#include "hip_builtins.h"
#endif

// For the assertions that layout.py appends. NVRTC has no offsetof, and checks only their sizes.
#if defined(__CUDACC_RTC__)
#define LIES_AT(Struct, field, offset) true
#else
#define LIES_AT(Struct, field, offset) (__builtin_offsetof(Struct, field) == offset)
#endif

template <class To, class From> DEVICE To bit_cast(const From& from) { return __builtin_bit_cast(To, from); }
template <class T> DEVICE constexpr T lesser(T a, T b) { return b < a ? b : a; }

// N values that move in one access.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T items[N];
    DEVICE T& operator[](int i) { return items[i]; }
    DEVICE const T& operator[](int i) const { return items[i]; }
};

// Compilers keep an access whole only if its type is made of plain words.
template <int BYTES> struct WordsOf { using type = Pack<unsigned, BYTES / 4>; };
#if defined(VENDOR_AMD) && !defined(EMULATED)
template <> struct WordsOf<16> { using type = unsigned __attribute__((ext_vector_type(4))); };
template <> struct WordsOf<8> { using type = unsigned __attribute__((ext_vector_type(2))); };
#endif
template <> struct WordsOf<2> { using type = unsigned short; };
template <> struct WordsOf<1> { using type = unsigned char; };
template <int BYTES> using Words = typename WordsOf<BYTES>::type;

// Ours, since NVRTC has no half type without the CUDA toolkit's headers.
struct f16 { unsigned short bits; };

#if defined(EMULATED)
#include "emulated.h"
#else
#define CHECK_ACCESS(base, address, bytes) {}
#endif

#if defined(VENDOR_AMD)
#include "amd.h"
#else
#include "nvidia.h"
#endif

// The block's LDS, as one struct. Python sizes it, since it must know what fits to choose a tile.
template <class Layout> DEVICE Layout& block_memory() {
    static_assert(sizeof(Layout) <= LDS_BYTES, "the kernel's lds_bytes is too small");
    return *reinterpret_cast<Layout*>(lds_start());
}

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % WAVE_SIZE; }
DEVICE int wave_index() { return threadIdx.x / WAVE_SIZE; }
DEVICE int block_index() { return blockIdx.x; }
// Unsigned, since the last block may reach past the largest int.
DEVICE unsigned grid_index() { return blockIdx.x * THREADS + threadIdx.x; }
DEVICE void barrier() { __syncthreads(); }
