// A torch device that keeps its tensors in ordinary memory and has the CPU compute with them.
// It adds nothing but refusals: those of CUDA and, on request, that of MPS.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool has_float64 = true;

void check_type(at::ScalarType type) {
  TORCH_CHECK_TYPE(has_float64 || type != at::kDouble, "The stand-in device has no float64.");
}

// Memory

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes);
    return {block, block, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

Tensor empty(IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  const auto type = c10::dtype_or_default(dtype);
  check_type(type);
  return at::detail::empty_generic(shape, &memory, kKeys, type, format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  const auto type = c10::dtype_or_default(dtype);
  check_type(type);
  return at::detail::empty_strided_generic(shape, strides, &memory, kKeys, type);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef shape, optional<at::MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  const c10::Storage& storage = tensor.storage();
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (needed > storage.nbytes()) {
    c10::DataPtr larger = memory.allocate(needed);
    if (storage.nbytes()) memory.copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

Tensor& use_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef shape,
                    IntArrayRef strides) {
  c10::TensorImpl* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  inner->set_sizes_contiguous(shape);
  if (!strides.empty()) inner->set_sizes_and_strides(shape, strides);
  return tensor;
}

// The same memory, labelled as the CPU's.
Tensor seen_by_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto options = tensor.options().device(at::kCPU);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor copy(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  check_type(to.scalar_type());  // a cast on the way out would be the device's work
  if (to.numel()) seen_by_cpu(to).copy_(seen_by_cpu(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

// Random numbers

// One of the CPU's generators under the device's label.
struct Stream final : c10::GeneratorImpl {
  at::Generator source;

  explicit Stream(at::Generator from = at::detail::createCPUGenerator())
      : GeneratorImpl(kDevice, kKeys), source(std::move(from)) {}

  void set_current_seed(uint64_t seed) override { source.set_current_seed(seed); }
  uint64_t current_seed() const override { return source.current_seed(); }
  uint64_t seed() override { return source.seed(); }
  void set_offset(uint64_t offset) override { source.set_offset(offset); }
  uint64_t get_offset() const override { return source.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    source.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return source.get_state().getIntrusivePtr();
  }
  Stream* clone_impl() const override { return new Stream(source.clone()); }
};

const at::Generator& default_generator() {
  static const auto* generator = new at::Generator(at::make_generator<Stream>());
  return *generator;
}

// Arithmetic

// Beside the device's tensors CUDA takes a single number from the CPU, but only to read it.
void check_place(const c10::FunctionSchema& schema, const c10::Argument& argument,
                 const Tensor& tensor, bool may_be_number) {
  if (!tensor.defined() || !tensor.is_cpu() || (may_be_number && tensor.dim() == 0)) return;
  TORCH_CHECK(false, schema.name(), " mixes devices: `", argument.name(), "` is on the CPU.");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    if (value->isTensor()) {
      const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      check_place(schema, argument, value->toTensor(), !is_written);
    } else if (value->isTensorList() && argument.name() != "indices") {
      for (const Tensor& part : value->toTensorVector()) check_place(schema, argument, part, false);
    } else if (argument.name() == "generator") {
      const at::Generator given = value->isNone() ? default_generator() : value->toGenerator();
      TORCH_CHECK(given.device().type() == kType, schema.name(), " got a generator of the CPU.");
      *value = given.get<Stream>()->source;
    }
    ++value;
  }
  at::native::cpu_fallback(op, stack);
}

// What torch asks of any device

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  static c10::Stream only() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }

  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  // All work is done by the time a call returns, so there is never an event to wait for.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Stream>();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY(standin, library) {
  c10::SetAllocator(kType, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("default_generator", []() -> at::Generator { return default_generator(); });
  library.def("draw_from", [](at::Generator source) {
    default_generator().get<Stream>()->source = std::move(source);
  });
  library.def("offer_float64", [](bool is_offered) { has_float64 = is_offered; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", use_storage);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  // A view must share memory, so it cannot be made from a copy on the CPU.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // Torch has generic forms of these, which rely on kernels that a device would bring along.
  for (const char* name : {"abs", "abs.out", "cat", "convolution", "convolution_backward",
                           "native_group_norm", "native_layer_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}
