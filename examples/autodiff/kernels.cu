// The elementwise operations. `Zip` in device.rs lists them in this order, with the host's versions.

extern "C" __global__ void zip(unsigned op, const float* a, const float* b, unsigned b_len,
                               float* out, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    float x = a[i], y = b[i % b_len];
    out[i] = op == 0 ? x + y : op == 1 ? x - y : op == 2 ? x * y : y > 0 ? x : 0;
}
