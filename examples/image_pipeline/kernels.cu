// The stages on the device, one thread to a pixel. stages/host.rs has the same arithmetic.
// After a change, run scripts/make-ptx.

// A sample and its neighbours in the same channel, by compass point.
struct Window {
    int nw, n, ne, w, c, e, sw, s, se;
};

__device__ int blur(Window p) {
    return (p.nw + p.ne + p.sw + p.se + 2 * (p.n + p.w + p.e + p.s) + 4 * p.c + 8) >> 4;
}

__device__ int sharpen(Window p) {
    return 5 * p.c - (p.n + p.w + p.e + p.s);
}

__device__ int edges(Window p) {
    int across = (p.ne + 2 * p.e + p.se) - (p.nw + 2 * p.w + p.sw);
    int down = (p.sw + 2 * p.s + p.se) - (p.nw + 2 * p.n + p.ne);
    return abs(across) + abs(down);
}

// A frame has fewer than 2^31 samples, so an int indexes it.
template <typename Sample, int Formula(Window)>
__device__ void filter(const Sample* __restrict__ from, Sample* __restrict__ to, int width,
                       int height, int channels) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= width * height) return;
    int x = pixel % width, y = pixel / width, row = width * channels;
    // Beyond the border, the nearest pixel repeats.
    int w = x > 0 ? -channels : 0, e = x + 1 < width ? channels : 0;
    int n = y > 0 ? -row : 0, s = y + 1 < height ? row : 0;
    int colours = channels < 3 ? 1 : 3, brightest = Sample(-1);
    from += pixel * channels;
    to += pixel * channels;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        if (i == colours) break;
        const Sample* p = from + i;
        Window window = {p[n + w], p[n], p[n + e], p[w], p[0], p[e], p[s + w], p[s], p[s + e]};
        to[i] = min(max(Formula(window), 0), brightest);
    }
    if (channels > colours) to[colours] = from[colours];
}

#define KERNEL(name, Sample, formula)                                                      \
    extern "C" __global__ void name(const Sample* from, Sample* to, int width, int height, \
                                    int channels) {                                        \
        filter<Sample, formula>(from, to, width, height, channels);                        \
    }

KERNEL(blur_8, unsigned char, blur)
KERNEL(blur_16, unsigned short, blur)
KERNEL(sharpen_8, unsigned char, sharpen)
KERNEL(sharpen_16, unsigned short, sharpen)
KERNEL(edges_8, unsigned char, edges)
KERNEL(edges_16, unsigned short, edges)
