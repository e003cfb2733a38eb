// A libMIOpen that computes on the CPU, with the real one's traps: built kernels belong to a handle,
// a handle is not safe for threads, and OpTensor broadcasts as if everything were NCHW.
//
// The number of filters chooses how a fusion goes wrong. Each compilation is a line in $DOUBLE_JOURNAL.
// $DOUBLE_LAYOUT limits it to one layout, and $DOUBLE_COMPILER (fails, crashes) spoils every compilation.
// With -DROCM_7 it has CLAMP and ExecuteFusionPlan_v2, and claims a workspace for every plan as 7.2 does.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

namespace {

enum Filters { CRASHES = 13, HANGS = 17, WRONG = 19, NOT_BUILT = 23, NO_SOLVER = 29, TWO_LAUNCHES = 31, SKIPS_ONE = 37, LEAKY_ONLY = 41, MISCOMPILED = 43, DIRECT = 44 };
enum Status { OK = 0, BAD_PARAMETER = 3, NOT_IMPLEMENTED = 6, UNKNOWN_ERROR = 7, UNSUPPORTED = 8 };
enum Mode { NONE = 0, LOGISTIC = 1, TANH = 2, RELU = 3, CLIPPED = 7, LEAKY = 8, ELU = 9, CLAMP = 10 };
constexpr uint64_t STRIPPED_SOLUTION = 5, WORKING_SOLUTION = 6;
constexpr size_t WORKSPACE_BYTES = 64;

struct Tensor {
    bool half, nhwc;
    int n, c, h, w;
    size_t count() const { return size_t(n) * c * h * w; }
    size_t at(size_t i, int j, int y, int x) const {
        return nhwc ? ((i * h + y) * w + x) * c + j : ((i * c + j) * h + y) * w + x;
    }
    double get(const void *data, size_t i) const { return half ? double(((_Float16 *)data)[i]) : ((float *)data)[i]; }
    void set(void *data, size_t i, double value) const {
        if (half) ((_Float16 *)data)[i] = _Float16(value);
        else ((float *)data)[i] = value;
    }
};
struct Conv { int pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w, groups; };
struct Activation { int mode; double alpha, beta; };
struct Plan { Tensor x, w; Conv conv; bool bias; int mode; };
struct Arguments { const void *w, *bias; double alpha, beta; };
struct Handle { std::set<std::string> built; std::atomic<int> users; };
struct Solution { float time; size_t workspace; uint64_t id; int algorithm; };

struct Using {
    Handle *handle;
    Using(Handle *h) : handle(h) { if (handle->users++) abort(); }
    ~Using() { handle->users--; }
};

int complain(int status, const char *message) {
    fprintf(stderr, "MIOpen Error: host:src/double.cpp:1: %s\n", message);
    return status;
}

std::string key(const Plan &p) {
    std::string text;
    const Conv &c = p.conv;
    for (int each : {int(p.x.half), int(p.x.nhwc), p.x.n, p.x.c, p.x.h, p.x.w, p.w.n, p.w.h, p.w.w, c.pad_h, c.pad_w,
                     c.stride_h, c.stride_w, c.dilation_h, c.dilation_w, c.groups, int(p.bias), p.mode})
        text += std::to_string(each) + " ";
    return text;
}

int compile() {
    const char *fault = getenv("DOUBLE_COMPILER");
    if (!fault) return OK;
    if (std::string(fault) == "crashes") abort();
    fprintf(stderr, "clang: error: cannot find ROCm device library\n");
    return complain(UNKNOWN_ERROR, "Cant find file: kernel.cl.o");
}

int build(Handle *handle, const Plan &plan, const char *solver) {
    Using guard(handle);
    if (int status = compile()) return status;
    if (!handle->built.insert(key(plan)).second) return OK;
    if (getenv("MIOPEN_LOG_LEVEL")) fprintf(stderr, "MIOpen(HIP): Info [FindSolutionImpl] %s\n", solver);
    if (const char *path = getenv("DOUBLE_JOURNAL")) {
        FILE *journal = fopen(path, "a");
        const char *database = getenv("MIOPEN_USER_DB_PATH");
        fprintf(journal, "%s%s\n", key(plan).c_str(), database ? database : "");
        fclose(journal);
    }
    return OK;
}

bool takes(const Tensor &x) {
    const char *only = getenv("DOUBLE_LAYOUT");
    return !only || std::string(only) == (x.nhwc ? "NHWC" : "NCHW");
}

int build_fused(Handle *handle, const Plan &plan) {
    const int filters = plan.w.n;
    if (!takes(plan.x) || filters == NO_SOLVER || (filters == LEAKY_ONLY && plan.mode != LEAKY)) return UNSUPPORTED;
    if (filters == CRASHES) raise(SIGSEGV);
    while (filters == HANGS) pause();
    if (filters == NOT_BUILT) return complain(UNKNOWN_ERROR, "Failed to load kernel source: Winograd.s");
    if (filters == MISCOMPILED) return complain(UNKNOWN_ERROR, "Code object build failed. Source: fused.cl");
#ifdef ROCM_7
    if (plan.mode > CLAMP) return UNSUPPORTED;
#endif
    return build(handle, plan, filters == DIRECT ? "ConvOclDirectFwdFused" : "DoubleFused");
}

double activate(Activation a, double x) {
    switch (a.mode) {
    case LOGISTIC: return 1 / (1 + exp(-x));
    case TANH: return a.beta * tanh(a.alpha * x);
    case RELU: return std::max(x, 0.0);
    case CLIPPED: return std::min(std::max(x, 0.0), a.alpha);
    case LEAKY: return x > 0 ? x : a.alpha * x;
    case ELU: return x > 0 ? x : a.alpha * expm1(x);
#ifdef ROCM_7
    case CLAMP: return std::max(a.alpha, std::min(a.beta, x));
#endif
    default: return x;
    }
}

// On the stand-in, addresses lead nowhere.
bool only_counted(int launches) {
    int *count = (int *)dlsym(RTLD_DEFAULT, "standin_launches");
    if (count) *count += launches;
    return count;
}

int convolve(Handle *handle, const Plan &plan, const Arguments &arguments, const void *x, const void *z,
             const Tensor &out, void *y) {
    Using guard(handle);
    const Tensor &in = plan.x, &w = plan.w;
    const Conv &c = plan.conv;
    const bool fused = plan.bias || plan.mode;
    if (!handle->built.count(key(plan))) return complain(UNKNOWN_ERROR, "No invoker was registered");
    if (in.c != w.c * c.groups || in.nhwc != w.nhwc || in.nhwc != out.nhwc) return BAD_PARAMETER;
    if (only_counted(fused && w.n == TWO_LAUNCHES ? 2 : 1)) return OK;
    for (size_t i = 0; i < out.count(); i++) {
        if (fused && w.n == SKIPS_ONE && i == out.count() / 3) continue;
        int column = i % out.w, row = i / out.w % out.h, k = i / out.w / out.h % out.c, n = i / out.w / out.h / out.c;
        double sum = plan.bias ? out.get(arguments.bias, k) : 0;
        for (int tap = 0; tap < w.c * w.h * w.w; tap++) {
            int s = tap % w.w, r = tap / w.w % w.h, j = tap / w.w / w.h;
            int in_row = row * c.stride_h + r * c.dilation_h - c.pad_h;
            int in_column = column * c.stride_w + s * c.dilation_w - c.pad_w;
            if (in_row < 0 || in_row >= in.h || in_column < 0 || in_column >= in.w) continue;
            int channel = k / (w.n / c.groups) * w.c + j;
            sum += in.get(x, in.at(n, channel, in_row, in_column)) * w.get(arguments.w, w.at(k, j, r, s));
        }
        if (z) sum += out.get(z, out.at(n, k, row, column));
        if (fused && w.n == WRONG) sum *= 1.01;
        out.set(y, out.at(n, k, row, column), activate({plan.mode, arguments.alpha, arguments.beta}, sum));
    }
    return OK;
}

}  // namespace

#define API extern "C" __attribute__((visibility("default"))) int
#define OBJECT(Name, Type)                                                    \
    API miopenCreate##Name(void **made) { return *made = new Type(), OK; }    \
    API miopenDestroy##Name(void *made) { return delete (Type *)made, OK; }

OBJECT(TensorDescriptor, Tensor)
OBJECT(ConvolutionDescriptor, Conv)
OBJECT(ActivationDescriptor, Activation)
OBJECT(OperatorArgs, Arguments)

API miopenGetVersion(size_t *major, size_t *minor, size_t *patch) { return *major = 3, *minor = 4, *patch = 0, OK; }

API miopenCreateWithStream(void **handle, void *) {
    if (getenv("DOUBLE_DIES_AT_START")) abort();
    return *handle = new Handle(), OK;
}
API miopenDestroy(void *handle) { return delete (Handle *)handle, OK; }

API miopenSetNdTensorDescriptorWithLayout(void *tensor, int type, int layout, const int *n, int) {
    return *(Tensor *)tensor = {type == 0, layout == 1, n[0], n[1], n[2], n[3]}, OK;
}
API miopenInitConvolutionDescriptor(void *conv, int, int pad_h, int pad_w, int u, int v, int dilation_h, int dilation_w) {
    return *(Conv *)conv = {pad_h, pad_w, u, v, dilation_h, dilation_w, 1}, OK;
}
API miopenSetConvolutionGroupCount(void *conv, int groups) { return ((Conv *)conv)->groups = groups, OK; }
API miopenSetActivationDescriptor(void *activation, int mode, double alpha, double beta, double) {
    return *(Activation *)activation = {mode, alpha, beta}, OK;
}

API miopenCreateFusionPlan(void **plan, int, void *x) { return *plan = new Plan{*(Tensor *)x}, OK; }
API miopenDestroyFusionPlan(void *plan) { return delete (Plan *)plan, OK; }
API miopenCreateOpConvForward(void *plan, void **, void *conv, void *w) {
    return ((Plan *)plan)->conv = *(Conv *)conv, ((Plan *)plan)->w = *(Tensor *)w, OK;
}
API miopenCreateOpBiasForward(void *plan, void **, void *) { return ((Plan *)plan)->bias = true, OK; }
API miopenCreateOpActivationForward(void *plan, void **, int mode) { return ((Plan *)plan)->mode = mode, OK; }
API miopenCompileFusionPlan(void *handle, void *plan) {
    if (getenv("DOUBLE_FAILS_OUTSIDE_THE_PROBE") && !getenv("MIOPEN_LOG_LEVEL")) return UNKNOWN_ERROR;
    return build_fused((Handle *)handle, *(Plan *)plan);
}
API miopenFusionPlanGetWorkSpaceSize(void *, void *, size_t *bytes, int) { return *bytes = WORKSPACE_BYTES, OK; }

API miopenSetOpArgsConvForward(void *arguments, void *, void *, void *, void *w) { return ((Arguments *)arguments)->w = w, OK; }
API miopenSetOpArgsBiasForward(void *arguments, void *, void *, void *, void *bias) {
    return ((Arguments *)arguments)->bias = bias, OK;
}
API miopenSetOpArgsActivForward(void *arguments, void *, void *, void *, double alpha, double beta, double) {
    return ((Arguments *)arguments)->alpha = alpha, ((Arguments *)arguments)->beta = beta, OK;
}

#ifdef ROCM_7
API miopenExecuteFusionPlan() { return NOT_IMPLEMENTED; }
API miopenExecuteFusionPlan_v2(void *handle, void *plan, void *, void *x, void *out, void *y, void *arguments,
                               void *workspace, size_t bytes) {
    if (!workspace && (bytes || ((Plan *)plan)->w.n == TWO_LAUNCHES)) return BAD_PARAMETER;
#else
API miopenExecuteFusionPlan(void *handle, void *plan, void *, void *x, void *out, void *y, void *arguments) {
#endif
    return convolve((Handle *)handle, *(Plan *)plan, *(Arguments *)arguments, x, nullptr, *(Tensor *)out, y);
}

API miopenConvolutionBiasActivationForward(void *handle, float *, void *in, void *x, void *filter, void *w, void *conv, int,
                                           void *, size_t, float *z_scale, void *, void *z, void *, void *bias,
                                           void *activation, void *out, void *y) {
    if (((Activation *)activation)->mode != RELU)
        return complain(NOT_IMPLEMENTED, "only Activation Mode == miopenActivationRELU is supported");
    Plan plan{*(Tensor *)in, *(Tensor *)filter, *(Conv *)conv, true, RELU};
    if (int status = build_fused((Handle *)handle, plan)) return status;
    return convolve((Handle *)handle, plan, {w, bias}, x, *z_scale == 1 ? z : nullptr, *(Tensor *)out, y);
}

API miopenConvolutionForwardGetSolution(void *, void *, void *in, void *, void *, size_t, size_t *count, void *found) {
    ((Solution *)found)[0] = {1, 0, STRIPPED_SOLUTION, 3};
    ((Solution *)found)[1] = {2, WORKSPACE_BYTES, WORKING_SOLUTION, 0};
    return *count = takes(*(Tensor *)in) ? 2 : 0, OK;
}
API miopenConvolutionForwardCompileSolution(void *handle, void *filter, void *in, void *conv, void *, uint64_t id) {
    if (id != WORKING_SOLUTION) return UNKNOWN_ERROR;
    return build((Handle *)handle, {*(Tensor *)in, *(Tensor *)filter, *(Conv *)conv}, "DoublePlain");
}
API miopenConvolutionForwardImmediate(void *handle, void *filter, void *w, void *in, void *x, void *conv, void *out, void *y,
                                      void *workspace, size_t bytes, uint64_t id) {
    if (id != WORKING_SOLUTION || !workspace || bytes < WORKSPACE_BYTES) return BAD_PARAMETER;
    return convolve((Handle *)handle, {*(Tensor *)in, *(Tensor *)filter, *(Conv *)conv}, {w}, x, nullptr, *(Tensor *)out, y);
}

API miopenOpTensor(void *, int, float *, void *, void *a, float *, void *, void *b, float *, void *sum, void *c) {
    const Tensor &t = *(Tensor *)sum;
    if (int status = compile()) return status;
    if (only_counted(1)) return OK;
    for (size_t i = 0; i < t.count(); i++) t.set(c, i, t.get(a, i) + t.get(b, i / (t.h * t.w) % t.c));
    return OK;
}
