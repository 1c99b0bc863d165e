// What we use of torch's stable C ABI. Its header takes longer to compile than all our kernels.

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include <exception>

typedef struct AtenTensorOpaque* AtenTensorHandle;
typedef struct TorchLibraryOpaque* TorchLibraryHandle;
typedef int32_t AOTITorchError;
using Kernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

extern "C" {
int32_t aoti_torch_device_type_cpu(), aoti_torch_dtype_bool(), aoti_torch_dtype_uint8(), aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int16(), aoti_torch_dtype_int32(), aoti_torch_dtype_int64(), aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(), aoti_torch_dtype_float64();
size_t aoti_torch_dtype_element_size(int32_t dtype);

AOTITorchError aoti_torch_get_dim(AtenTensorHandle, int64_t*), aoti_torch_get_numel(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle, int64_t**), aoti_torch_get_strides(AtenTensorHandle, int64_t**);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle, int32_t*), aoti_torch_get_data_ptr(AtenTensorHandle, void**);
AOTITorchError aoti_torch_get_storage_size(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_storage_offset(AtenTensorHandle, int64_t*);
AOTITorchError torch_get_const_data_ptr(AtenTensorHandle, const void**), torch_get_num_threads(uint32_t*);

AOTITorchError aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t device_type, int32_t device_index, AtenTensorHandle* result);
AOTITorchError aoti_torch__reinterpret_tensor(AtenTensorHandle, int64_t rank, const int64_t* sizes,
                                              const int64_t* strides, int64_t more_offset, AtenTensorHandle* result);
AOTITorchError aoti_torch_new_tensor_handle(AtenTensorHandle, AtenTensorHandle* result);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle);

AOTITorchError aoti_torch_library_init_fragment(const char* space, const char* file, uint32_t line,
                                                TorchLibraryHandle*);
AOTITorchError aoti_torch_library_init_impl(const char* space, const char* key, const char* file, uint32_t line,
                                            TorchLibraryHandle*);
AOTITorchError aoti_torch_library_def(TorchLibraryHandle, const char* schema);
AOTITorchError aoti_torch_library_impl(TorchLibraryHandle, const char* name, Kernel);
AOTITorchError aoti_torch_call_dispatcher(const char* name, const char* overload, uint64_t* stack);

// This is there since torch 2.13,
__attribute__((weak)) const char* torch_exception_get_what_without_backtrace();
// and this where torch is built with oneDNN.
__attribute__((weak)) AOTITorchError aoti_torch_cpu__linear_pointwise(AtenTensorHandle x, AtenTensorHandle weight,
                                                                      AtenTensorHandle* bias, const char* activation,
                                                                      const double** scalars, int64_t count,
                                                                      const char** algorithm, AtenTensorHandle* result);
}

// Python gets it as a RuntimeError.
struct Error : std::exception {
  const char* const message;

  explicit Error(const char* message) : message(message) {}
  const char* what() const noexcept override { return message; }
};

inline void require(bool holds, const char* message) {
  if (!holds) throw Error(message);
}

// Makes a tensor on the CPU. A large block is new to the process at each call, and a page fault can cost more than
// computing the page, so it gets huge pages.
inline AtenTensorHandle empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype) {
  AtenTensorHandle handle;
  require(!aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cpu(), 0, &handle),
          "DefaultCPUAllocator: can't allocate memory for a kernel's result");
#ifdef MADV_HUGEPAGE
  int64_t bytes;
  void* data;
  if (!aoti_torch_get_storage_size(handle, &bytes) && bytes >= 4 << 20 && !aoti_torch_get_data_ptr(handle, &data)) {
    madvise(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) & ~uintptr_t(4095)), bytes, MADV_HUGEPAGE);
  }
#endif
  return handle;
}
