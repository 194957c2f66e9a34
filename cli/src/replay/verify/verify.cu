// Writes and checks the pattern of `pattern.rs`. An array starts on a multiple of 256 bytes, so
// all but its last few bytes are aligned words; the first thread takes those few.

typedef unsigned long long u64;

__device__ u64 word(u64 seed, u64 index) {
    u64 product = (seed + index) * 0x9E3779B97F4A7C15ull;
    return product ^ (product >> 32);
}

__device__ u64 first_word() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ u64 stride() { return (u64)gridDim.x * blockDim.x; }

extern "C" __global__ void fill(unsigned char* to, u64 len, u64 seed) {
    u64 words = len / 8;
    for (u64 i = first_word(); i < words; i += stride()) ((u64*)to)[i] = word(seed, i);
    if (first_word() == 0) {
        u64 tail = word(seed, words);
        for (u64 i = words * 8; i < len; i++, tail >>= 8) to[i] = (unsigned char)tail;
    }
}

// Adds the wrong bytes to `tally[0]` and, if there are any, lowers `tally[1]` to `line`.
extern "C" __global__ void check(const unsigned char* from, u64 len, u64 seed, u64 line,
                                 u64* tally) {
    u64 words = len / 8, wrong = 0;
    for (u64 i = first_word(); i < words; i += stride()) {
        for (u64 bits = ((const u64*)from)[i] ^ word(seed, i); bits != 0; bits >>= 8) {
            wrong += (bits & 0xff) != 0;
        }
    }
    if (first_word() == 0) {
        u64 tail = word(seed, words);
        for (u64 i = words * 8; i < len; i++, tail >>= 8) wrong += from[i] != (unsigned char)tail;
    }
    if (wrong != 0) {
        atomicAdd(&tally[0], wrong);
        atomicMin(&tally[1], line);
    }
}
