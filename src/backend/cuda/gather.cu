// Makes many small copies between the device and page-locked host memory in one launch.
//
// The copies are laid end to end as rows of 256 bytes. Each thread takes 16-byte words at a stride
// of the whole grid, and finds the copy that a word belongs to by binary search.

// gather.rs has the same figures.
constexpr unsigned THREADS = 256;
constexpr unsigned MOST_COPIES = 200;
constexpr unsigned WORDS_PER_ROW = 16;

struct Batch {
    uint4* to[MOST_COPIES];
    const uint4* from[MOST_COPIES];
    // The first row of each copy, and then the number of rows.
    unsigned starts[MOST_COPIES + 1];
    unsigned count;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const Batch batch) {
    const unsigned long long words = 1ull * batch.starts[batch.count] * WORDS_PER_ROW;
    unsigned copy = 0;
    for (unsigned long long word = blockIdx.x * THREADS + threadIdx.x; word < words;
         word += gridDim.x * THREADS) {
        const unsigned row = word / WORDS_PER_ROW;
        for (unsigned beyond = batch.count; beyond - copy > 1;) {
            const unsigned middle = (copy + beyond) / 2;
            if (batch.starts[middle] <= row) {
                copy = middle;
            } else {
                beyond = middle;
            }
        }
        const unsigned long long offset = word - 1ull * batch.starts[copy] * WORDS_PER_ROW;
        __stcg(batch.to[copy] + offset, __ldcg(batch.from[copy] + offset));
    }
}
