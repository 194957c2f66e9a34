// The kernels, one thread to an output element. element.rs has the same arithmetic for the host.
// An array has fewer than 2^31 elements, so no index overflows. After a change, run scripts/make-ptx.

// In the order of `Op` in element.rs.
enum Op : unsigned { ADD, SUB, MUL, DIV, REM, MIN, MAX, EQ, NE, LT, LE, GT, GE, ASSIGN };

template <typename T>
__device__ T compare_or_assign(Op op, T a, T b) {
    switch (op) {
        case EQ: return a == b;
        case NE: return a != b;
        case LT: return a < b;
        case LE: return a <= b;
        case GT: return a > b;
        case GE: return a >= b;
        default: return b;
    }
}

// Signed overflow is undefined in C++, so whatever can wrap is done unsigned.
__device__ int apply(Op op, int a, int b) {
    switch (op) {
        case ADD: return unsigned(a) + unsigned(b);
        case SUB: return unsigned(a) - unsigned(b);
        case MUL: return unsigned(a) * unsigned(b);
        case DIV: return b == 0 ? 0 : b == -1 ? int(0u - unsigned(a)) : a / b;
        case REM: return b == 0 ? a : b == -1 ? 0 : a % b;
        case MIN: return min(a, b);
        case MAX: return max(a, b);
        default: return compare_or_assign(op, a, b);
    }
}

// CUDA's own min and max ignore a NaN.
template <typename Float>
__device__ Float apply(Op op, Float a, Float b) {
    switch (op) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return a / b;
        case REM: return fmod(a, b);
        case MIN: return a != a || a < b || (a == b && signbit(a)) ? a : b;
        case MAX: return a != a || a > b || (a == b && signbit(b)) ? a : b;
        default: return compare_or_assign(op, a, b);
    }
}

// A double holds every int and float exactly, so going through one rounds only once.
__device__ void store(int* to, double x) { *to = x != x ? 0 : __double2int_rz(x); }
__device__ void store(float* to, double x) { *to = __double2float_rn(x); }
__device__ void store(double* to, double x) { *to = x; }

__device__ unsigned position() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void iota(int* out, unsigned len) {
    unsigned i = position();
    if (i < len) out[i] = i;
}

// A null operand stands for the scalar after it. An operand may be `out` itself.
#define MAP(name, T)                                                                         \
    extern "C" __global__ void map_##name(Op op, const T* a, T a_scalar, const T* b,         \
                                          T b_scalar, T* out, unsigned len) {                \
        unsigned i = position();                                                             \
        if (i < len) out[i] = apply(op, a ? a[i] : a_scalar, b ? b[i] : b_scalar);           \
    }

#define FOLD(name, T)                                                                        \
    extern "C" __global__ void fold_##name(Op op, const T* from, unsigned from_len, T* out,  \
                                           unsigned len) {                                   \
        unsigned i = position();                                                             \
        if (i >= len) return;                                                                \
        T total = from[i];                                                                   \
        for (unsigned j = i + len; j < from_len; j += len) total = apply(op, total, from[j]); \
        out[i] = total;                                                                      \
    }

#define CONVERT(name, From, To)                                                              \
    extern "C" __global__ void convert_##name(const From* from, To* out, unsigned len) {     \
        unsigned i = position();                                                             \
        if (i < len) store(out + i, from[i]);                                                \
    }

#define KERNELS(name, T)          \
    MAP(name, T)                  \
    FOLD(name, T)                 \
    CONVERT(name##_i32, T, int)   \
    CONVERT(name##_f32, T, float) \
    CONVERT(name##_f64, T, double)

KERNELS(i32, int)
KERNELS(f32, float)
KERNELS(f64, double)
