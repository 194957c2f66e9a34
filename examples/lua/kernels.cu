// Elementwise kernels on floats; `arrays.rs` has the host versions.

#define FOR_EACH(i, n)                                                       \
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; \
         i += gridDim.x * blockDim.x)

extern "C" __global__ void fill(float* to, unsigned long long n, float value) {
    FOR_EACH(i, n) to[i] = value;
}

extern "C" __global__ void combine(float* to, unsigned long long n, const float* a, const float* b,
                                   int multiply) {
    FOR_EACH(i, n) to[i] = multiply ? a[i] * b[i] : a[i] + b[i];
}
