// Ops in torch's stable C ABI.
// Build with -DNAMESPACE=... for the ops' namespace.

#ifndef __clang__
#pragma GCC optimize("tree-loop-vectorize,vect-cost-model=very-cheap")  // Inductor's flags turn `omp simd` off.
#endif

#include <initializer_list>
#include <type_traits>

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)

constexpr int kMostRank = 64;
constexpr const char* kNoMemory = "DefaultCPUAllocator: can't allocate memory for a kernel";

// An argument, which the kernel owns. It is read through a const pointer, so that no write is noted for a weight.
struct Tensor {
  AtenTensorHandle handle = nullptr;
  const void* data = nullptr;
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = -1;

  explicit Tensor(uint64_t value, bool optional = false) {
    if (optional && value) {
      uint64_t* boxed = reinterpret_cast<uint64_t*>(value);
      value = *boxed;
      delete boxed;
    }
    if (!(handle = reinterpret_cast<AtenTensorHandle>(value))) return;
    aoti_torch_get_dim(handle, &rank), aoti_torch_get_dtype(handle, &dtype);
    aoti_torch_get_sizes(handle, &sizes), aoti_torch_get_strides(handle, &strides);
    require(!torch_get_const_data_ptr(handle, &data), "A kernel was given a tensor with no data");
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() {
    if (handle) aoti_torch_delete_tensor_object(handle);
  }

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
  bool is(int32_t wanted, int64_t dimensions) const { return dtype == wanted && rank == dimensions; }
  bool has_dense_rows() const { return sizes[rank - 1] == 1 || strides[rank - 1] == 1; }
  bool is_contiguous() const {
    int64_t step = 1;
    bool holds = true;
    for (int at = rank - 1; at >= 0; step *= sizes[at--]) holds &= sizes[at] == 1 || strides[at] == step;
    return holds || !step;
  }
};

// Makes a result, and puts it on the stack.
template <class T>
T* result(uint64_t* stack, const int64_t* sizes, const int64_t* strides, int rank, int32_t dtype) {
  const AtenTensorHandle handle = empty_strided(rank, sizes, strides, dtype);
  void* data;
  aoti_torch_get_data_ptr(handle, &data);
  *stack = reinterpret_cast<uint64_t>(handle);
  return static_cast<T*>(data);
}

// The same, contiguous.
template <class T>
T* result(uint64_t* stack, const int64_t* sizes, int rank, int32_t dtype) {
  int64_t strides[kMostRank];
  for (int64_t at = rank - 1, step = 1; at >= 0; step *= sizes[at] ? sizes[at] : 1, --at) strides[at] = step;
  return result<T>(stack, sizes, strides, rank, dtype);
}

inline int threads_for(int64_t work) {
  uint32_t threads;
  torch_get_num_threads(&threads);
  return work < (1 << 15) ? 1 : threads;
}

// Registers an op for as long as the process lives.
inline bool define(const char* name, const char* schema, Kernel kernel) {
  TorchLibraryHandle fragment, cpu;
  return !aoti_torch_library_init_fragment(TEXT(NAMESPACE), __FILE__, __LINE__, &fragment) &&
         !aoti_torch_library_def(fragment, schema) &&
         !aoti_torch_library_init_impl(TEXT(NAMESPACE), "CPU", __FILE__, __LINE__, &cpu) &&
         !aoti_torch_library_impl(cpu, name, kernel);
}
