// Runs one launch of KERNEL, whose source the compiler includes before this file.
// Standard input: the grid, the block size, the argument count, each argument's header and bytes, and then the planes
// that the frame descriptors in the first argument point to.
// Standard output: for each argument, a byte that says whether it is a non-const array, and if so its bytes.
#include <stdio.h>
#include <stdlib.h>

#include <type_traits>
#include <utility>

namespace host {

constexpr unsigned MAX_THREADS_PER_BLOCK = 1024;
constexpr unsigned MAX_GRID_Y = 65535;

struct Argument {
  long long is_array, dtype_kind, item_size, byte_count;  // `dtype_kind` is NumPy's `dtype.kind`
  void* data;
};
Argument arguments[32];

// Prints `message` and exits with status 1 unless `condition` is true.
void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

// Reads exactly `byte_count` bytes of standard input into `buffer`.
void read_bytes(void* buffer, size_t byte_count) {
  require(fread(buffer, 1, byte_count, stdin) == byte_count, "the request is truncated");
}

long long read_int64() {
  long long value;
  read_bytes(&value, sizeof value);
  return value;
}

// Reads `argument` and checks it against the type `Parameter`. Its allocation has exactly its size, so that
// AddressSanitizer detects an access beyond either end.
template <class Parameter>
void read_argument(Argument& argument) {
  using Item = std::remove_pointer_t<Parameter>;
  argument = {read_int64(), read_int64(), read_int64(), read_int64(), nullptr};
  char expected_kind = std::is_signed_v<Item> ? 'i' : 'u';
  if (std::is_floating_point_v<Item>) expected_kind = 'f';
  require(
      argument.is_array == std::is_pointer_v<Parameter> && argument.dtype_kind == expected_kind &&
          argument.item_size == sizeof(Item),
      "an argument's type differs from the kernel's");
  argument.data = malloc(argument.byte_count);
  read_bytes(argument.data, argument.byte_count);
}

// Reads each plane into its own allocation, and replaces its address in the frame `descriptors`.
void read_planes(Argument& descriptors) {
  const long long plane_count = read_int64();
  for (long long i = 0; i < plane_count; ++i) {
    const long long address_index = read_int64();
    const long long origin_offset = read_int64();
    const long long byte_count = read_int64();
    char* plane = static_cast<char*>(malloc(byte_count));
    read_bytes(plane, byte_count);
    static_cast<char**>(descriptors.data)[address_index] = plane + origin_offset;
  }
}

// Returns `argument` as the pointer or scalar that the kernel takes.
template <class Parameter>
Parameter get_argument_value(const Argument& argument) {
  if constexpr (std::is_pointer_v<Parameter>) return static_cast<Parameter>(argument.data);
  else return *static_cast<Parameter*>(argument.data);
}

// Writes whether `argument` is an output of the kernel, and if so its bytes.
template <class Parameter>
void write_argument(const Argument& argument) {
  const bool is_output = std::is_pointer_v<Parameter> && !std::is_const_v<std::remove_pointer_t<Parameter>>;
  fputc(is_output, stdout);
  if (is_output) fwrite(argument.data, 1, argument.byte_count, stdout);
}

// Reads the request, runs the blocks in sequence with a POSIX thread for each CUDA thread, and writes the outputs.
template <class... Parameter, size_t... I>
void launch_kernel(void (*)(Parameter...), std::index_sequence<I...>) {
  gridDim = {unsigned(read_int64()), unsigned(read_int64())};
  blockDim = {unsigned(read_int64()), 1};
  require(blockDim.x <= MAX_THREADS_PER_BLOCK && gridDim.y <= MAX_GRID_Y, "the launch exceeds CUDA's limits");
  require(read_int64() == sizeof...(I), "the count of arguments differs from the kernel's");
  (read_argument<Parameter>(arguments[I]), ...);
  read_planes(arguments[0]);

  const auto run_thread = [](void* thread_index) -> void* {
    threadIdx = {unsigned(reinterpret_cast<size_t>(thread_index)), 0};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        KERNEL(get_argument_value<Parameter>(arguments[I])...);
        __syncthreads();  // the next block reuses the shared memory
      }
    }
    return nullptr;
  };
  pthread_t threads[MAX_THREADS_PER_BLOCK];
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 18);  // small, because AddressSanitizer clears each stack's shadow memory
  pthread_barrier_init(&block_barrier, nullptr, blockDim.x);
  for (size_t i = 0; i < blockDim.x; ++i) {
    require(!pthread_create(&threads[i], &attributes, run_thread, reinterpret_cast<void*>(i)), "pthread_create failed");
  }
  for (size_t i = 0; i < blockDim.x; ++i) pthread_join(threads[i], nullptr);
  (write_argument<Parameter>(arguments[I]), ...);
}

// Deduces the indices of the kernel's parameters.
template <class... Parameter>
void launch_kernel(void (*kernel)(Parameter...)) {
  launch_kernel(kernel, std::index_sequence_for<Parameter...>());
}

}  // namespace host

int main() { host::launch_kernel(KERNEL); }
