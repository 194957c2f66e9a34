// Moves a block down onto itself in one launch, with no scratch memory.
//
// Thread blocks draw tickets, and ticket n takes the next tile of the source into registers. It
// announces that, waits until the (at most two) earlier tiles that lie under its target have been
// taken too, and stores. A block waits only for earlier tickets, whose blocks are already running,
// so it cannot deadlock. Tickets run on across launches, which must not overlap.

// slide.rs has the same figures.
constexpr unsigned THREADS = 256;
constexpr unsigned WORDS_PER_THREAD = 8;

constexpr unsigned long long TILE = THREADS * WORDS_PER_THREAD;
constexpr unsigned long long RING = 4096;

__device__ unsigned long long next_ticket;
// One more than the last ticket to announce itself at each place in the ring.
__device__ volatile unsigned long long announced[RING];

__device__ void await(unsigned long long ticket) {
    while (announced[ticket % RING] <= ticket) {
    }
}

// `words` and `distance` count 16-byte words.
extern "C" __global__ void __launch_bounds__(THREADS)
slide(uint4* from, unsigned long long words, unsigned long long distance,
      unsigned long long first_ticket) {
    __shared__ unsigned long long ticket;
    if (threadIdx.x == 0) ticket = atomicAdd(&next_ticket, 1ull);
    __syncthreads();

    const unsigned long long start = (ticket - first_ticket) * TILE;
    uint4 held[WORDS_PER_THREAD];
#pragma unroll
    for (unsigned i = 0; i < WORDS_PER_THREAD; i++) {
        const unsigned long long word = start + i * THREADS + threadIdx.x;
        if (word < words) held[i] = __ldcg(from + word);
    }
    __threadfence();
    __syncthreads();

    if (threadIdx.x == 0) {
        // Announcing in turn lets a later ticket's value vouch for the earlier ones in its place.
        if (ticket >= RING) await(ticket - RING);
        __threadfence();
        announced[ticket % RING] = ticket + 1;
        if (start >= distance) await(first_ticket + (start - distance) / TILE);
        if (start + TILE > distance) await(first_ticket + (start + TILE - 1 - distance) / TILE);
        __threadfence();
    }
    __syncthreads();

    uint4* to = from - distance;
#pragma unroll
    for (unsigned i = 0; i < WORDS_PER_THREAD; i++) {
        const unsigned long long word = start + i * THREADS + threadIdx.x;
        if (word < words) __stcg(to + word, held[i]);
    }
}
