// The subset of CUDA that the kernels use, for a host compiler. Blocks run one at a time, on POSIX threads.
#include <math.h>
#include <pthread.h>

#define __global__
#define __device__
#define __shared__ static

struct Dim2 {
  unsigned x, y;
};
static thread_local Dim2 threadIdx, blockIdx;
static Dim2 blockDim, gridDim;
static pthread_barrier_t block_barrier;

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
