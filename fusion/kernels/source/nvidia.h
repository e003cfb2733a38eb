// NVIDIA's side of portable.h.
#pragma once

#if !defined(EMULATED)
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) void

DEVICE float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE f16 narrow(float x) {
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    return result;
}
DEVICE Pack<f16, 2> narrow(float x, float y) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y), "f"(x));
    return bit_cast<Pack<f16, 2>>(pair);
}
DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float at_least(float x, float low) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    return x;
}
DEVICE float at_most(float x, float high) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
    return x;
}
DEVICE Pack<f16, 2> pair_maxima(Pack<f16, 2> x, Pack<f16, 2> y) {
    unsigned pair;
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(bit_cast<unsigned>(x)), "r"(bit_cast<unsigned>(y)));
    return bit_cast<Pack<f16, 2>>(pair);
}
DEVICE Pack<f16, 2> pair_products(Pack<f16, 2> x, Pack<f16, 2> y) {
    unsigned pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(bit_cast<unsigned>(x)), "r"(bit_cast<unsigned>(y)));
    return bit_cast<Pack<f16, 2>>(pair);
}
// The barrier orders a block's stores before one thread's release, which then publishes them all.
DEVICE void publish_stores() {}
DEVICE int count_arrival(int* counter) {
    int earlier;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
    return earlier;
}
DEVICE void raise_to(int* word, int least) { atomicMax(word, least); }
DEVICE int take(int* word) { return atomicExch(word, 0); }
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE float saturate(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
// Of a byte, the compiler would choose a conversion that has a quarter of this one's rate.
DEVICE float float_of(int x) {
    float converted;
    asm("cvt.rn.f32.s32 %0, %1;" : "=f"(converted) : "r"(x));
    return converted;
}
// From sm_90 on, one instruction rounds, saturates and packs two.
template <bool ARE_SIGNED> DEVICE unsigned saturated_bytes(Pack<float, 4> x) {
    unsigned word = 0;
    UNROLL for (int i = 2; i >= 0; i -= 2) {
        const int low = __float2int_rn(x[i]), high = __float2int_rn(x[i + 1]);
        if constexpr (ARE_SIGNED) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
        else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
    }
    return word;
}
DEVICE int add_short_product(int sum, int a, int b) { return sum + a * b; }
template <bool A_IS_SIGNED> DEVICE int add_byte_products(int sum, unsigned a, unsigned b) {
    if constexpr (A_IS_SIGNED) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
DEVICE bool any_lane(bool holds) { return __any_sync(~0u, holds); }
DEVICE void settle(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void settle(int& x) { asm volatile("" : "+r"(x)); }

// Tells the compiler that no store of this launch changes the value, so that it may load early.
template <class T> DEVICE T load_unchanging(const T* address) {
    if constexpr (sizeof(T) == 16) return bit_cast<T>(__ldg(reinterpret_cast<const uint4*>(address)));
    else if constexpr (sizeof(T) == 8) return bit_cast<T>(__ldg(reinterpret_cast<const uint2*>(address)));
    else if constexpr (sizeof(T) == 4) return bit_cast<T>(__ldg(reinterpret_cast<const unsigned*>(address)));
    else return *address;
}

// The compiler would branch around each store, and work its address out anew in there.
#define STORE_WHERE(form, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global" form "; }" :: "r"(int(is_wanted)), "l"(address), __VA_ARGS__)
template <class T> DEVICE void store_where(bool is_wanted, void* address, T w) {
    if constexpr (sizeof w == 16) STORE_WHERE(".v4.b32 [%1], {%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    else if constexpr (sizeof w == 8) STORE_WHERE(".v2.b32 [%1], {%2, %3}", "r"(w[0]), "r"(w[1]));
    else if constexpr (sizeof w == 4) STORE_WHERE(".b32 [%1], %2", "r"(w[0]));
    else STORE_WHERE(".b16 [%1], %2", "h"(w));
}

DEVICE char* lds_start() {
    extern __shared__ __align__(128) char lds[];
    return lds;
}
DEVICE unsigned lds_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int BYTES, bool READ_AGAIN> DEVICE void cp_async(void* destination, const void* source, int present) {
    if constexpr (BYTES == 16 && !READ_AGAIN)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :: "r"(lds_address(destination)), "l"(source), "r"(present));
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                     :: "r"(lds_address(destination)), "l"(source), "n"(BYTES), "r"(present));
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

DEVICE Words<16> ldmatrix_x4(const void* row) {
    Words<16> r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(lds_address(row)));
    return r;
}
DEVICE Words<16> ldmatrix_x4_trans(const void* row) {
    Words<16> r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(lds_address(row)));
    return r;
}
DEVICE Pack<float, 4> mma_m16n8k16(Words<16> a, Words<8> b, Pack<float, 4> c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    return c;
}
#define MMA_M16N8K32(type_of_a) \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type_of_a ".s8.s32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool A_IS_SIGNED> DEVICE Pack<int, 4> mma_m16n8k32(Words<16> a, Words<8> b, Pack<int, 4> c) {
    if constexpr (A_IS_SIGNED) MMA_M16N8K32("s8");
    else MMA_M16N8K32("u8");
    return c;
}
#endif

constexpr bool FMAS_ISSUE_IN_PAIRS = false;

// This compiler orders a main loop well by itself.
DEVICE void keep_order() {}
DEVICE int opaque(int x) { return x; }
DEVICE void lds_barrier() { __syncthreads(); }

DEVICE unsigned read_lane(unsigned word, int lane) { return __shfl_sync(~0u, word, lane); }
template <int DISTANCE> DEVICE unsigned swap_lanes(unsigned word) { return __shfl_xor_sync(~0u, word, DISTANCE); }

template <bool ARE_SIGNED, class Level> DEVICE unsigned four_bytes(const Level* levels) {
    Pack<float, 4> own;
    UNROLL for (int i = 0; i < 4; ++i) own[i] = levels[i].unsaturated();
    return saturated_bytes<ARE_SIGNED>(own);
}

// As in amd.h. Here a branch costs nothing.
template <class T, int N> class LoadOrZero {
    Words<N * sizeof(T)> words;

public:
    template <class Buffer> DEVICE void start(Buffer source, int start, int offset, bool is_present) {
        words = {};
        if (is_present) words = bit_cast<decltype(words)>(source.template load<N>(start + offset));
    }
    DEVICE auto result() const { return words; }
};

// As in amd.h, but the copy bypasses the registers, so that several tiles may be under way. It bypasses the first
// cache too, unless READ_AGAIN; that suits only long rows, of which each block has its own.
constexpr bool COPIES_NEED_REGISTERS = false;

template <class T, int N, bool READ_AGAIN> struct TileCopy {
    template <class Buffer> DEVICE void start(void* destination, Buffer source, int start, int offset, bool is_present) {
        constexpr int BYTES = N * sizeof(T);
        const int index = start + offset;
        if constexpr (BYTES >= 4)
            cp_async<BYTES, READ_AGAIN>(
                destination, source.template address<N>(index, is_present), is_present ? BYTES : 0);
        else
            *static_cast<Pack<T, N>*>(destination) = is_present ? source.template load<N>(index) : Pack<T, N>{};
    }
    DEVICE void finish(void*) const {}
    // Once it is awaited. A thread needs no barrier to see its own.
    DEVICE auto arrived(const void* destination) const { return *static_cast<const Words<N * sizeof(T)>*>(destination); }
};

DEVICE void commit_copies() { cp_async_commit(); }
template <int NEWEST> DEVICE void await_copies_except() { cp_async_wait<NEWEST>(); }
