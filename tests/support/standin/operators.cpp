// The numbers of torch's CUDA kernels. An op runs its real host code, which checks, allocates and launches. If that
// launched a kernel, the op's CPU kernel, or the one in references.py, follows it down the stream over the same memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include "device.h"

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;

auto &registrations = *new std::vector<c10::RegistrationHandleRAII>;

standin::Stream current_stream() {
  auto *cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  return static_cast<standin::Stream>(cuda->getStreamNativeHandle(cuda->getStream({c10::kCUDA, 0})));
}

// Like a real kernel, the result knows addresses and keeps no device memory alive.
Tensor on_host(const Tensor &tensor, bool is_written) {
  if (!tensor.defined()) return tensor;
  bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  if (!tensor.is_cuda()) return is_written || is_number ? tensor : tensor.clone();  // a launch takes these by value
  void *address = const_cast<void *>(tensor.const_data_ptr());
  Tensor view = at::from_blob(address, tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
  if (is_number) view.unsafeGetTensorImpl()->set_wrapped_number(true);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

IValue on_host(const IValue &value, bool is_written) {
  if (value.isTensor()) return on_host(value.toTensor(), is_written);
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, on_host(list.get(at), is_written));
  return list;
}

void collect(const IValue &value, std::vector<Tensor> &tensors) {
  if (value.isTensor()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (const IValue &item : value.toListRef()) collect(item, tensors);
}

bool is_written(const c10::Argument &argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool drops_nothing(const c10::FunctionSchema &schema, const Stack &arguments) {
  auto at = schema.argumentIndexWithName("dropout_p");
  return at && arguments[*at].toDouble() == 0;
}

// Where the op's generator stands. In a capture these are addresses, which torch fills before each replay.
at::PhiloxCudaState position_of_generator(const Stack &arguments) {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(0);
  for (const IValue &argument : arguments)
    if (argument.isGenerator() && argument.toGenerator().device().is_cuda()) generator = argument.toGenerator();
  std::lock_guard<std::mutex> lock(generator.mutex());
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
}

// The draws are the CPU's, but they follow from the CUDA generator's seed and offset alone, as the real ones do.
void drawing_from(const at::PhiloxCudaState &position, const standin::Work &work) {
  uint64_t seed = position.captured_ ? *position.seed_.ptr : position.seed_.val;
  uint64_t offset = position.captured_ ? *position.offset_.ptr + position.offset_intragraph_ : position.offset_.val;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  auto restore = c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
  generator.set_current_seed(seed + offset * 0x9E3779B9);  // references.py has the same sum
  work();
}

// A call whose host code is running.
struct Frame {
  Frame *outer;
  const c10::FunctionSchema &schema;
  Stack arguments;
  std::shared_ptr<std::vector<std::pair<Tensor, Tensor>>> preserved;

  // The ops inside an in-place op may write to its target before its own numbers are computed from that target.
  void preserve_targets() {
    if (outer) outer->preserve_targets();
    if (preserved) return;
    preserved = std::make_shared<std::vector<std::pair<Tensor, Tensor>>>();
    std::vector<Tensor> targets;
    for (size_t at = 0; at < arguments.size(); at++)
      if (is_written(schema.arguments()[at]) && !schema.arguments()[at].is_out()) collect(arguments[at], targets);
    if (targets.empty()) return;
    standin::isolated([&] {
      for (const Tensor &target : targets)
        if (target.defined() && target.is_cuda() && target.numel()) preserved->push_back({on_host(target, true), {}});
    });
    standin::submit(current_stream(), {.work = [pairs = preserved] {
                      for (auto &[target, copy] : *pairs) copy = target.clone();
                    }});
  }
};

thread_local Frame *innermost = nullptr;

struct WithNumbers : c10::OperatorKernel {
  c10::SafeKernelFunction host_code;
  std::optional<OperatorHandle> reference;
  bool has_cpu_kernel, is_random, is_mutable;

  WithNumbers(const OperatorHandle &op, std::optional<OperatorHandle> reference, bool has_cpu_kernel)
      : host_code(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        reference(reference),
        has_cpu_kernel(has_cpu_kernel),
        is_random(op.hasTag(at::Tag::nondeterministic_seeded)),
        is_mutable(op.schema().is_mutable()) {}

  void operator()(const OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
    const c10::FunctionSchema &schema = op.schema();
    Frame frame{innermost, schema, Stack(stack->end() - schema.arguments().size(), stack->end())};
    if (frame.outer && is_mutable) frame.outer->preserve_targets();
    std::optional<at::PhiloxCudaState> position;
    if (is_random && !drops_nothing(schema, frame.arguments)) position = position_of_generator(frame.arguments);
    int before = frame.outer ? standin::uncomputed : (standin::uncomputed = 0);
    {
      innermost = &frame, standin::open_ops++;
      auto leave = c10::make_scope_exit([&] { innermost = frame.outer, standin::open_ops--; });
      host_code.callBoxed(op, keys, stack);
    }
    if (standin::uncomputed == before) return;
    if (!reference && !has_cpu_kernel) {  // the op around it will do, as `convolution` does for cuDNN's
      TORCH_CHECK_NOT_IMPLEMENTED(frame.outer, "the stand-in has no numbers for ", schema.name());
      return;
    }
    standin::uncomputed = before;
    standin::Work work;
    standin::isolated([&] { work = numbers(op, frame, Stack(stack->end() - schema.returns().size(), stack->end())); });
    standin::submit(current_stream(), {.work = [=, is_inner = bool(frame.outer)] {
                      try {
                        position ? drawing_from(*position, work) : work();
                      } catch (const std::exception &error) {
                        // An inner op may be reading what a kernel of the outer one was to write.
                        auto *ours = dynamic_cast<const c10::Error *>(&error);
                        if (!is_inner) standin::fault(ours ? ours->msg() : error.what());
                      }
                    }});
  }

  standin::Work numbers(const OperatorHandle &op, const Frame &frame, const Stack &returned) const {
    Stack arguments;
    for (size_t at = 0; at < frame.arguments.size(); at++)
      arguments.push_back(on_host(frame.arguments[at], is_written(frame.schema.arguments()[at])));
    std::vector<Tensor> results;
    for (const IValue &value : returned) collect(value, results);
    for (Tensor &result : results) result = result.defined() && result.is_cuda() ? on_host(result, true) : Tensor();
    return [op, arguments, results, preserved = frame.preserved, reference = reference] {
      if (preserved)
        for (auto &[target, copy] : *preserved) target.copy_(copy);
      Stack stack = arguments;
      if (reference) {
        c10::List<std::optional<Tensor>> list;
        for (const Tensor &result : results) list.push_back(result.defined() ? std::optional(result) : std::nullopt);
        stack.push_back(list);
        return reference->callBoxed(&stack);
      }
      op.callBoxed(&stack);
      std::vector<Tensor> values;
      for (const IValue &value : stack) collect(value, values);
      // A by-product, such as a buffer for backward, may be missing or empty on either device.
      for (size_t at = 0; at < results.size(); at++)
        if (results[at].defined() && values[at].defined() && results[at].numel() && values[at].numel() &&
            results[at].const_data_ptr() != values[at].const_data_ptr())
          results[at].copy_(values[at].reshape(results[at].sizes()));
    };
  }
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning &) override {}
};

void wrap_every_op() {
  Silence silence;  // torch warns that a kernel is overridden
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool is_generic =
        has(DispatchKey::CompositeExplicitAutograd) || has(DispatchKey::CompositeExplicitAutogradNonFunctional);
    if (!has(DispatchKey::CUDA) && !is_generic) continue;
    auto reference = dispatcher.findSchema({"standin" + name.name.substr(name.name.find(':')), name.overload_name});
    bool has_cpu_kernel = is_generic || has(DispatchKey::CPU) || has(DispatchKey::CompositeImplicitAutograd);
    auto functor = std::make_unique<WithNumbers>(*op, reference, has_cpu_kernel);
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(functor));
    registrations.push_back(dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, {}, nullptr, "stand-in"));
  }
}

}  // namespace

// The first call must come outside all of torch's modes: work runs in the state that it finds.
extern "C" void standin_give_numbers(bool are_wanted) {
  static auto *plain = new at::ThreadLocalState;
  standin::isolated = [](const standin::Work &work) {
    at::ThreadLocalStateGuard state(*plain);
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    work();
  };
  registrations.clear();
  if ((standin::has_numbers = are_wanted)) wrap_every_op();
}
