// Usage: load SECONDS GIB [MODE]
// Runs kernels on GPU 0 for SECONDS with GIB GiB allocated. If GIB is 0, the kernel faults on a null pointer.
// MODE is full (the default), one-thread, matrix (an FP16 multiplication) or bursts (2 s of work in every 10 s).
#include <chrono>
#include <cstdlib>
#include <cublas_v2.h>
#include <string>
#include <thread>

__global__ void run_busy_loop(float *output) {
    float value = threadIdx.x;
    for (int iteration = 0; iteration < 1000000; iteration++) value = value * 0.999f + 1;
    output[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

int main(int argument_count, char **arguments) {
    using namespace std::chrono;
    const std::string mode = argument_count > 3 ? arguments[3] : "full";
    float *memory = nullptr;
    if (size_t gib = atoi(arguments[2])) cudaMalloc(&memory, gib << 30);
    cublasHandle_t cublas = nullptr;
    if (mode == "matrix") cublasCreate(&cublas);
    const auto start = steady_clock::now();
    do {
        if (mode == "matrix") {
            const int size = 8192;
            const float one = 1, zero = 0;
            cublasGemmEx(cublas, CUBLAS_OP_T, CUBLAS_OP_N, size, size, size, &one, memory, CUDA_R_16F, size, memory,
                         CUDA_R_16F, size, &zero, memory + size * size, CUDA_R_16F, size, CUBLAS_COMPUTE_32F,
                         CUBLAS_GEMM_DEFAULT);
        } else if (mode == "one-thread") {
            run_busy_loop<<<1, 1>>>(memory);
        } else if (mode == "bursts" && (steady_clock::now() - start) % 10s >= 2s) {
            std::this_thread::sleep_for(10ms);
        } else {
            run_busy_loop<<<2048, 256>>>(memory);
        }
        if (cudaDeviceSynchronize() != cudaSuccess) return 1;
    } while (steady_clock::now() - start < seconds(atoi(arguments[1])));
}
