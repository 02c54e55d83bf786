// A "cuda" device without a GPU. Its tensors are ordinary tensors that are labelled cuda:0. During each operator
// they are relabelled, and the CPU's kernel runs, or the meta kernel if only shapes are needed.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <sstream>

using namespace c10;

namespace {

const Device GPU(kCUDA, 0);
bool computes = true, logging = false;
std::atomic<int64_t> live{0}, peak{0}, next_address{int64_t(1) << 50};
std::ostringstream lines;  // a JSON array for each call

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
};

struct Allocation {
  DataPtr host;
  int64_t bytes;
};

void release(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  live -= allocation->bytes;
  delete allocation;
}

// Moves a storage to the GPU, and counts its bytes as the caching allocator rounds them.
void adopt(StorageImpl* storage, DataPtr host) {
  int64_t bytes = (storage->nbytes() + 511) / 512 * 512;
  void* address = computes ? host.get() : reinterpret_cast<void*>(next_address.fetch_add(bytes + 512));
  storage->set_data_ptr_noswap(DataPtr(address, new Allocation{std::move(host), bytes}, release, GPU));
  peak = std::max(peak.load(), live += bytes);
}

struct OpenTensor : TensorImpl {
  using TensorImpl::device_opt_;
};

void relabel(const at::Tensor& tensor, Device device) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  static_cast<OpenTensor*>(impl)->device_opt_ = device;
  auto* storage = impl->storage().unsafeGetStorageImpl();
  if (device.is_cuda() && storage->data_ptr().get_deleter() != release)
    adopt(storage, std::move(storage->mutable_data_ptr()));
  storage->mutable_data_ptr().unsafe_set_device(device);
}

template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

// The fields of `Operand` in device.py.
void describe(const at::Tensor& tensor, std::ostringstream& list) {
  if (!logging) return;
  int64_t touched = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); dim++) touched *= tensor.stride(dim) ? tensor.size(dim) : 1;
  list << (list.tellp() ? ",[" : "[") << tensor.is_cuda() << "," << touched << "," << tensor.sizes() << "]";
}

// During one operator, its tensors are on the host, and the operators inside it are not logged.
struct OnHost {
  const std::vector<at::Tensor>& tensors;
  const bool was_logging = std::exchange(logging, false);
  OnHost(const std::vector<at::Tensor>& all, Device host) : tensors(all) {
    for (auto& tensor : tensors) relabel(tensor, host);
  }
  ~OnHost() {
    for (auto& tensor : tensors) relabel(tensor, GPU);
    logging = was_logging;
  }
};

void run(const OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const Device host(computes ? kCPU : kMeta);
  const bool is_copy = name == "aten::copy_", is_item = name == "aten::_local_scalar_dense";
  const bool is_async = is_copy && stack->back().toBool();
  const size_t first = stack->size() - op.schema().arguments().size();
  std::vector<at::Tensor> on_gpu;
  std::ostringstream inputs, outputs;
  for (size_t index = first; index < stack->size(); index++) {
    IValue& value = (*stack)[index];
    if (value.isDevice() && value.toDevice().is_cuda()) value = host;
    each_tensor(value, [&](const at::Tensor& tensor) {
      describe(tensor, inputs);
      if (tensor.is_cuda()) return on_gpu.push_back(tensor);
      TORCH_CHECK(!tensor.dim() || is_copy || name.find("index") != name.npos, name, ": found cuda:0 and cpu tensors");
    });
  }
  if (!computes && (is_copy || is_item)) {  // the host reads zeros from a tensor, and one from a number
    at::Tensor self = (*stack)[first].toTensor();
    stack->resize(first);
    if (self.is_cpu() && self.is_contiguous()) std::memset(self.data_ptr(), 0, self.nbytes());
    stack->push_back(is_copy ? IValue(self) : self.is_floating_point() ? IValue(1.0) : IValue(int64_t(1)));
  } else {
    OnHost relabelled(on_gpu, host);
    op.redispatchBoxed(DispatchKeySet(computes ? DispatchKey::CPU : DispatchKey::Meta), stack);
  }
  for (size_t index = first; index < stack->size() && !is_copy; index++)
    each_tensor((*stack)[index], [&](const at::Tensor& tensor) {
      bool is_new = !tensor.is_cuda();
      relabel(tensor, GPU);
      if (is_new) describe(tensor, outputs);
    });
  if (logging)
    lines << "[\"" << op.schema().operator_name() << "\",[" << inputs.str() << "],[" << outputs.str() << "],"
          << is_async << "]\n";
}

}  // namespace

extern "C" {

void install(bool with_numbers) {
  computes = with_numbers;
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<&run>(); };
  auto* any = new torch::Library(torch::Library::IMPL, "_", DispatchKey::CUDA, __FILE__, __LINE__);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  any->fallback(kernel());
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {  // a composite kernel would win over the fallback
    auto op = Dispatcher::singleton().findOp(name);
    bool has_own = op->hasKernelForDispatchKey(DispatchKey::CUDA) || op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (name.name.rfind("aten::", 0) == 0 && (has_own || (name.name == "aten::copy_" && name.overload_name.empty())))
      aten->impl(toString(name).c_str(), kernel());
  }
}

int64_t peak_bytes() { return peak; }
void reset_peak() { peak = live.load(); }
void set_logging(bool on) { logging = on; }

void log_line(const char* line) {
  if (logging) lines << line << "\n";
}

const char* take_log() {
  static std::string text;
  text = lines.str();
  lines.str("");
  return text.c_str();
}

// FSDP frees and refills gathered weights this way.
void resize_storage(StorageImpl* storage, size_t bytes) {
  storage->set_nbytes(bytes);
  adopt(storage, computes ? GetCPUAllocator()->allocate(bytes) : DataPtr());
}
}
