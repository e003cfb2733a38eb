// The little of HIP that our kernels use. hipRTC's own header takes longer to parse than a small kernel to compile.
#pragma once

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, waves) __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))

struct HipIndex { unsigned x, y; };
#define threadIdx (HipIndex{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (HipIndex{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()})

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
DEVICE unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

#define FROM_COMPILER(name) DEVICE float name##f(float x) { return __builtin_##name##f(x); }
FROM_COMPILER(ceil) FROM_COMPILER(exp) FROM_COMPILER(exp2) FROM_COMPILER(fabs) FROM_COMPILER(floor)
FROM_COMPILER(rint) FROM_COMPILER(sqrt) FROM_COMPILER(trunc)
DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }

// OCML is ROCm's library of mathematics, which hipRTC links.
#define FROM_OCML(name) \
    extern "C" __device__ __attribute__((const)) float __ocml_##name##_f32(float); \
    DEVICE float name##f(float x) { return __ocml_##name##_f32(x); }
FROM_OCML(acos) FROM_OCML(acosh) FROM_OCML(asin) FROM_OCML(asinh) FROM_OCML(atan) FROM_OCML(atanh)
FROM_OCML(cos) FROM_OCML(cosh) FROM_OCML(erf) FROM_OCML(expm1) FROM_OCML(log) FROM_OCML(log1p)
FROM_OCML(rsqrt) FROM_OCML(sin) FROM_OCML(sinh) FROM_OCML(tan) FROM_OCML(tanh)
extern "C" __device__ __attribute__((const)) float __ocml_fmod_f32(float, float), __ocml_pow_f32(float, float);
DEVICE float fmodf(float a, float b) { return __ocml_fmod_f32(a, b); }
DEVICE float powf(float a, float b) { return __ocml_pow_f32(a, b); }
