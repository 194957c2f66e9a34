// Keeps its stream busy for a launch's recorded time. One thread is enough for that.

__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start = now();
    while (now() - start < nanoseconds) {}
}
