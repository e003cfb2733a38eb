// The vendors' built-ins on the host. portable.h includes this when the emulator compiles a kernel.
#pragma once
#include "machine.h"

#define KERNEL static void
#define CHECK_ACCESS(base, address, bytes) fuse_check_access(base, address, bytes)
#define threadIdx fuse_position.thread
#define blockIdx fuse_position.block

// Declared here, since <cmath> would double the time to compile.
extern "C" {
float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float),
    ceilf(float), cosf(float), coshf(float), erff(float), exp2f(float),
    expf(float), expm1f(float), fabsf(float), floorf(float), fmaf(float, float, float), fmaxf(float, float), fminf(float, float),
    fmodf(float, float), log1pf(float), logf(float), powf(float, float), rintf(float), sinf(float), sinhf(float),
    sqrtf(float), tanf(float), tanhf(float), truncf(float);
}

inline void __syncthreads() { fuse_barrier(); }
inline void publish_stores() {}
inline int count_arrival(int* counter) { return (*counter)++; }
inline void raise_to(int* word, int least) { *word = *word < least ? least : *word; }
inline int take(int* word) { return __atomic_exchange_n(word, 0, __ATOMIC_RELAXED); }
inline float rounded_product(float a, float b) {
    volatile float product = a * b;
    return product;
}
inline float saturate(float x, float low, float high) { return x > low ? (x < high ? x : high) : low; }
inline float float_of(int x) { return x; }
inline int add_short_product(int sum, int a, int b) { return sum + (a << 8 >> 8) * (b << 8 >> 8); }
inline int __clz(int x) { return __builtin_clz(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

inline float widen(f16 x) { return fuse_widened[x.bits]; }
inline f16 narrow(float x) { return {fuse_narrow(x)}; }
inline Pack<f16, 2> narrow(float x, float y) { return {{narrow(x), narrow(y)}}; }
inline Pack<f16, 2> pair_maxima(Pack<f16, 2> x, Pack<f16, 2> y) {
    for (int i = 0; i < 2; ++i) x[i] = widen(y[i]) > widen(x[i]) || widen(y[i]) != widen(y[i]) ? y[i] : x[i];
    return x;
}
inline Pack<f16, 2> pair_products(Pack<f16, 2> x, Pack<f16, 2> y) {
    return {{narrow(widen(x[0]) * widen(y[0])), narrow(widen(x[1]) * widen(y[1]))}};
}
inline float quick_exp2(float x) { return exp2f(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float quick_reciprocal(float x) { return 1.0f / x; }
#if defined(VENDOR_NVIDIA)
template <bool ARE_SIGNED> unsigned saturated_bytes(Pack<float, 4> x) {
    unsigned word = 0;
    for (int i = 0; i < 4; ++i)
        word |= (int(x[i] != x[i] ? 0 : saturate(rintf(x[i]), -128 * ARE_SIGNED, 255 - 128 * ARE_SIGNED)) & 255u) << 8 * i;
    return word;
}
inline float at_least(float x, float low) { return x < low || low != low ? low : x; }
inline float at_most(float x, float high) { return x > high || high != high ? high : x; }
#endif
template <class T> void settle(T&) {}
template <class T> T load_unchanging(const T* address) { return *address; }
template <class T> void store_where(bool is_wanted, void* address, T words) {
    if (is_wanted) *static_cast<T*>(address) = words;
}
inline char* lds_start() { return fuse_position.lds; }

template <class T, int N> using Native = Pack<T, N>;

template <class A, class B, class C> C on_whole_wave(Instruction instruction, A a, B b, C c) {
    fuse_execute(instruction, {&a, &b, &c});
    return c;
}

inline Pack<float, 8> __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Pack<f16, 16> a, Pack<f16, 16> b, Pack<float, 8> c) {
    return on_whole_wave(Instruction::WMMA_GFX11, a, b, c);
}
inline Pack<float, 8> __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(
    Pack<f16, 8> a, Pack<f16, 8> b, Pack<float, 8> c) {
    return on_whole_wave(Instruction::WMMA_GFX12, a, b, c);
}
inline Pack<float, 4> __builtin_amdgcn_mfma_f32_16x16x16f16(
    Pack<f16, 4> a, Pack<f16, 4> b, Pack<float, 4> c, int, int, int) {
    return on_whole_wave(Instruction::MFMA, a, b, c);
}
inline Pack<float, 4> __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, Pack<float, 4> c, int, int, int) {
    return on_whole_wave(Instruction::MFMA_FP32, a, b, c);
}
inline float __builtin_amdgcn_fdot2(Pack<f16, 2> a, Pack<f16, 2> b, float sum, bool) {
    return sum + widen(a[0]) * widen(b[0]) + widen(a[1]) * widen(b[1]);
}
// Of these two only the signed forms that wrap are modelled.
inline Pack<int, 8> __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
    bool a_is_signed, Pack<int, 4> a, bool b_is_signed, Pack<int, 4> b, Pack<int, 8> c, bool clamps) {
    if (!a_is_signed || !b_is_signed || clamps) __builtin_trap();
    return on_whole_wave(Instruction::WMMA_GFX11_I8, a, b, c);
}
inline Pack<int, 8> __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(
    bool a_is_signed, Pack<int, 2> a, bool b_is_signed, Pack<int, 2> b, Pack<int, 8> c, bool clamps) {
    if (!a_is_signed || !b_is_signed || clamps) __builtin_trap();
    return on_whole_wave(Instruction::WMMA_GFX12_I8, a, b, c);
}
inline Pack<int, 4> __builtin_amdgcn_mfma_i32_16x16x16i8(int a, int b, Pack<int, 4> c, int, int, int) {
    return on_whole_wave(Instruction::MFMA_I8, a, b, c);
}
inline Pack<int, 4> __builtin_amdgcn_mfma_i32_16x16x32_i8(long a, long b, Pack<int, 4> c, int, int, int) {
    return on_whole_wave(Instruction::MFMA_I8_DEEP, a, b, c);
}
template <bool A_IS_SIGNED> int add_byte_products(int sum, unsigned a, unsigned b) {
    for (int shift = 0; shift < 32; shift += 8) {
        const int first = A_IS_SIGNED ? static_cast<signed char>(a >> shift) : a >> shift & 255;
        sum += first * static_cast<signed char>(b >> shift);
    }
    return sum;
}
inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) { return add_byte_products<true>(sum, a, b); }
#if defined(VENDOR_AMD)
inline void keep_order() {}
inline int opaque(int x) { return x; }
inline void await_lds() {}
// Each byte of the selectors picks one of the eight in `high` and `low`.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
    unsigned word = 0;
    for (int shift = 0; shift < 32; shift += 8) word |= ((1ul * high << 32 | low) >> 8 * (selectors >> shift & 7) & 255) << shift;
    return word;
}
inline void __builtin_amdgcn_s_barrier() { fuse_barrier(); }
inline unsigned __builtin_amdgcn_ds_swizzle(unsigned word, unsigned pattern) {
    return on_whole_wave(Instruction::SWIZZLE, word, pattern, 0u);
}
inline unsigned __builtin_amdgcn_ds_bpermute(unsigned address, unsigned word) {
    return on_whole_wave(Instruction::PERMUTE, word, address, 0u);
}
template <int BYTES> Words<BYTES> buffer_load(Words<16> descriptor, unsigned offset) {
    Words<BYTES> result;
    fuse_buffer_load(&result, BYTES, &descriptor, offset);
    return result;
}
#endif

inline int uniform(int x) { return x; }
inline bool any_lane(bool holds) { return on_whole_wave(Instruction::VOTE, unsigned(holds), 0u, 0u); }
inline unsigned __shfl_sync(unsigned, unsigned word, unsigned lane) {
    return on_whole_wave(Instruction::PERMUTE, word, lane * 4, 0u);
}
inline unsigned __shfl_xor_sync(unsigned, unsigned word, unsigned mask) {
    return on_whole_wave(Instruction::BUTTERFLY, word, mask, 0u);
}
inline Pack<float, 4> mma_m16n8k16(Words<16> a, Words<8> b, Pack<float, 4> c) {
    return on_whole_wave(Instruction::MMA, a, b, c);
}
template <bool A_IS_SIGNED> Pack<int, 4> mma_m16n8k32(Words<16> a, Words<8> b, Pack<int, 4> c) {
    return on_whole_wave(A_IS_SIGNED ? Instruction::MMA_I8 : Instruction::MMA_U8, a, b, c);
}
inline Words<16> ldmatrix_x4(const void* row) {
    Words<16> result;
    fuse_execute(Instruction::LDMATRIX, {row, nullptr, &result});
    return result;
}
inline Words<16> ldmatrix_x4_trans(const void* row) {
    Words<16> result;
    fuse_execute(Instruction::LDMATRIX_TRANS, {row, nullptr, &result});
    return result;
}
template <int BYTES, bool> void cp_async(void* destination, const void* source, int present) {
    fuse_copy_later(destination, source, BYTES, present);
}
inline void cp_async_commit() { fuse_commit_copies(); }
template <int PENDING> void cp_async_wait() { fuse_await_copies(PENDING); }
