// The PrivateUse1 backend behind sim.py. Its memory is the host's, and the CPU computes each op.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

// sim.py reads and writes these through ctypes.
struct Counters {
  int64_t bytes, peak_bytes, kernels, waits, is_capturing, has_failed;
};
extern "C" {
Counters counters = {};
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;

const Device kDevice(c10::DeviceType::PrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Above 0 while the CPU computes an op. The copies for that are no part of the simulation.
thread_local int depth = 0;

void count_kernel() { counters.kernels += depth == 0; }

// The wait is counted before it fails, so that a test sees it even if the error is caught.
void count_wait() {
  if (depth > 0) return;
  counters.waits += 1;
  TORCH_CHECK(!counters.is_capturing, "sim: the host may not wait during graph capture");
  TORCH_CHECK(!counters.has_failed, "sim: a kernel failed an assertion");
}

// Memory

std::mutex blocks_lock;
auto& block_sizes = *new std::unordered_map<void*, size_t>;  // Tensors may outlive the statics.

void free_block(void* block) {
  std::lock_guard<std::mutex> lock(blocks_lock);
  counters.bytes -= block_sizes.extract(block).mapped();
  std::free(block);
}

class CountingAllocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> lock(blocks_lock);
    void* block = std::calloc(size + 1, 1);
    counters.bytes += block_sizes[block] = size;
    counters.peak_bytes = std::max(counters.peak_bytes, counters.bytes);
    return c10::DataPtr(block, block, free_block, kDevice);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = counters.bytes;
    stats.allocated_bytes[0].peak = counters.peak_bytes;
    return stats;
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  bool initialized() override { return true; }
  void resetPeakStats(DeviceIndex) override { counters.peak_bytes = counters.bytes; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
} allocator;

// One device with one stream. Its clock advances by a millisecond with each kernel.

class OneDevice : public c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void synchronizeStream(const Stream&) const override { count_wait(); }
  void synchronizeDevice(DeviceIndex) const override { count_wait(); }

  // An event is the time of its recording, plus 1 so that it is never null.
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(counters.kernels + 1);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return reinterpret_cast<intptr_t>(end) - reinterpret_cast<intptr_t>(start);
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { count_wait(); }
};

class Runtime : public at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

// Tensors

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device>, optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, type);
}

Tensor cpu_alias(const Tensor& tensor) {
  auto options = tensor.options().device(at::kCPU);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  target.is_cpu() ? count_wait() : count_kernel();
  cpu_alias(target).copy_(cpu_alias(source));
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  at::native::resize_(target, source.sizes());
  return copy_from(source, target, false);
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) { return at::native::set_(tensor, storage); }

at::Scalar item(const Tensor& tensor) {
  count_wait();
  return cpu_alias(tensor).item();
}

// Ops

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  // The host needs their results, for a size or an answer.
  if (name == "aten::nonzero" || name == "aten::masked_select" || name == "aten::equal") count_wait();
  count_kernel();
  depth += 1;
  std::shared_ptr<void> leave(nullptr, [](void*) { depth -= 1; });
  at::native::cpu_fallback(op, stack);
}

// CUDA has one kernel for a list only if its tensors are dense and of one type.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto tensors = (stack->end() - op.schema().arguments().size())->toTensorVector();
  bool is_uniform = std::all_of(tensors.begin(), tensors.end(), [&](const Tensor& tensor) {
    return tensor.dtype() == tensors[0].dtype() && tensor.is_non_overlapping_and_dense();
  });
  if (!is_uniform && depth == 0) counters.kernels += tensors.size() - 1;
  run_kernel(op, stack);
}

template <c10::BoxedKernel::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_kernel>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kDevice.type(), &allocator);
  c10::impl::DeviceGuardImplRegistrar(kDevice.type(), new OneDevice);
  at::RegisterPrivateUse1HooksInterface(new Runtime);

  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("resize_", at::native::resize_);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);

  // torch has a slow default for these, which the fallback would never be asked about.
  library.impl("native_layer_norm", boxed<run_kernel>());
  for (const auto& op : c10::Dispatcher::singleton().getAllOpNames()) {
    bool is_foreach = op.name.starts_with("aten::_foreach_") && !op.overload_name.ends_with("out");
    if (is_foreach) library.impl(c10::toString(op).c_str(), boxed<run_foreach>());
  }
}
