// Fetches each program's row with TMA, and stores it scaled. A block takes rows until none are left.

struct __align__(64) TensorMap { unsigned long long opaque[16]; };

extern "C" __global__ void __cluster_dims__(2, 1, 1)
twice(bool negate, const float* source, float* result, unsigned short half_bits, int rows,
      const __grid_constant__ TensorMap map, int grid_x, int grid_y, int grid_z) {
    extern __shared__ __align__(128) unsigned char shared[];
    float* row = (float*)(shared + 65536);  // beyond the default limit of 48 KB
    unsigned barrier = (unsigned)__cvta_generic_to_shared(shared), tile = barrier + 65536;
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    float scale = __uint_as_float((unsigned)half_bits << 16) * (negate ? -1 : 1);
    int column = blockIdx.x % 2 * 32, phase = 0;
    for (int program = blockIdx.x / 2; program < grid_x * grid_y * grid_z; program += gridDim.x / 2, phase ^= 1) {
        if (threadIdx.x == 0) {
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 128;" ::"r"(barrier) : "memory");
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%3, %4}], [%2];"
                         ::"r"(tile), "l"(&map), "r"(barrier), "r"(column), "r"(program) : "memory");
        }
        for (unsigned done = 0; !done;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
        result[program * 64 + column + threadIdx.x] = row[threadIdx.x] * scale;
        __syncthreads();
    }
}
