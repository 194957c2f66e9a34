// Test kernels on 32-bit words. Each first spins for `micros`, to widen races; `mod.rs` has the
// host versions.

__device__ void spin(unsigned micros) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < micros * 1000ull);
}

#define FOR_EACH_WORD(i, n)                                                  \
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; \
         i += gridDim.x * blockDim.x)

extern "C" __global__ void fill(unsigned* to, unsigned long long n, unsigned seed, unsigned micros) {
    spin(micros);
    FOR_EACH_WORD(i, n) to[i] = seed + (unsigned)i * 0x9E3779B1u;
}

extern "C" __global__ void mix(unsigned* to, const unsigned* from, unsigned long long n,
                               unsigned micros) {
    spin(micros);
    FOR_EACH_WORD(i, n) to[i] = to[i] * 31 + from[i];
}

extern "C" __global__ void step(unsigned* to, unsigned long long n, unsigned micros) {
    spin(micros);
    FOR_EACH_WORD(i, n) to[i] = to[i] * 3 + 1;
}

extern "C" __global__ void fault() { __trap(); }
