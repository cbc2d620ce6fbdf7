// Gives every CUDA operator its values. The operator first runs as it is, with its real checks,
// allocations and waits, but with kernels that do nothing. The same operator then runs on the CPU,
// over the same memory.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include "cards.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::Stack;

// These launch no kernel, or only choose one.
const char* const kWithoutValues[] = {
    "aten::empty",     "aten::resize",    "aten::set_",       "aten::record_stream",
    "aten::is_pinned", "aten::is_set_to", "aten::_fused_sdp",
};
// These have one body for all devices, which reaches CUDA kernels that have no CPU twin.
const char* const kComposites[] = {
    "aten::copy_", "aten::convolution", "aten::convolution_backward"};

template <typename Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), change));
  }
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  auto options = tensor.options().device(c10::kCPU);
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

standin::Stream& current_stream(int card) {
  return standin::stream_of(c10::cuda::getCurrentCUDAStream(card).stream(), card);
}

// From its first element to its last, with any gaps. By default, on its own card's stream.
void touch(const Tensor& tensor, bool writes, const std::string& work, int card = -1) {
  if (!tensor.is_cuda() || tensor.numel() == 0) {
    return;
  }
  int64_t span = 1;
  for (int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
    span += (tensor.size(dimension) - 1) * tensor.stride(dimension);
  }
  auto& stream = current_stream(card < 0 ? tensor.get_device() : card);
  standin::touch(stream, tensor.data_ptr(), span * tensor.itemsize(), writes, work);
}

// Stores the twin's results in the CUDA operator's.
void fill(const IValue& targets, const IValue& sources) {
  auto values = tensors_in(sources);
  auto tensors = tensors_in(targets);
  for (size_t index = 0; index < std::min(tensors.size(), values.size()); ++index) {
    const Tensor& tensor = tensors[index];
    const Tensor& value = values[index];
    if (tensor.numel() == 0 && value.numel() > 0) {
      tensor.resize_(value.sizes());  // its size depends on values, which were read as zeros
    }
    if (value.numel() > 0 && tensor.data_ptr() != value.data_ptr()) {
      on_host(tensor).copy_(value.reshape(tensor.sizes()));
    }
  }
}

// Lets the CPU draw as the card's generator would: from its seed and offset, and from nothing else.
class BorrowedRandomness {
 public:
  explicit BorrowedRandomness(uint64_t seed)
      : generator_(at::globalContext().defaultGenerator(c10::kCPU)),
        state_(generator_.get_state()) {
    generator_.set_current_seed(seed);
  }

  ~BorrowedRandomness() { generator_.set_state(state_); }

 private:
  at::Generator generator_;
  Tensor state_;
};

// One call of an operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Stack& stack)
      : op_(op),
        schema_(op.schema()),
        arguments_(stack.end() - schema_.arguments().size(), stack.end()),
        is_copy_(schema_.name() == "aten::copy_") {
    for (const IValue& argument : arguments_) {
      for (const Tensor& tensor : tensors_in(argument)) {
        card_ = tensor.is_cuda() ? tensor.get_device() : card_;
      }
    }
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      seed_ = next_seed();
    }
  }

  void touch_arguments() const {
    int card = -1;
    if (is_between_cards()) {
      // PyTorch is about to run it on the source's stream, after a wait for the target's.
      card = arguments_[1].toTensor().get_device();
      standin::Event target_is_free;
      standin::record(target_is_free, current_stream(arguments_[0].toTensor().get_device()));
      standin::wait(current_stream(card), target_is_free);
    }
    for (size_t index = 0; index < arguments_.size(); ++index) {
      for (const Tensor& tensor : tensors_in(arguments_[index])) {
        touch(tensor, is_written(index), schema_.name(), card);
      }
    }
  }

  void touch_results(const Stack& stack) const {
    size_t first = stack.size() - schema_.returns().size();
    for (size_t index = 0; index < schema_.returns().size(); ++index) {
      if (!schema_.returns()[index].alias_info()) {
        for (const Tensor& tensor : tensors_in(stack[first + index])) {
          touch(tensor, true, schema_.name());
        }
      }
    }
  }

  // `stack` ends with the CUDA operator's results.
  void compute_values(Stack& stack) const {
    // The modes above this kernel have seen the call once, and must not see it again.
    c10::impl::ExcludeDispatchKeyGuard plain(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks |
        c10::autocast_dispatch_keyset);
    std::optional<BorrowedRandomness> randomness;
    if (seed_) {
      randomness.emplace(*seed_);
    }
    const Stack twin_arguments = arguments_for_the_twin();
    Stack twin_results = twin_arguments;
    try {
      op_.callBoxed(&twin_results);
    } catch (const c10::Error& error) {
      if (!is_about_an_index(error)) {
        throw;
      }
      standin::fail_assertion(current_stream(card_));  // a card finds that only later
      return;
    }
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (is_written(index)) {
        fill(arguments_[index], twin_arguments[index]);
      }
    }
    size_t first = stack.size() - twin_results.size();
    for (size_t index = 0; index < twin_results.size(); ++index) {
      IValue& result = stack[first + index];
      if (!result.isTensor() && !result.isList()) {
        result = twin_results[index];
      } else if (!schema_.returns()[index].alias_info()) {
        fill(result, twin_results[index]);
      }
    }
  }

 private:
  static bool is_about_an_index(const c10::Error& error) {
    return dynamic_cast<const c10::IndexError*>(&error) ||
           error.msg().find("out of bounds") != std::string::npos;
  }

  bool is_written(size_t index) const {
    const c10::AliasInfo* alias = schema_.arguments()[index].alias_info();
    return alias && alias->isWrite();
  }

  bool is_between_cards() const {
    return is_copy_ && arguments_[0].toTensor().is_cuda() && arguments_[1].toTensor().is_cuda() &&
           arguments_[0].toTensor().device() != arguments_[1].toTensor().device();
  }

  uint64_t next_seed() const {
    at::Generator generator = at::globalContext().defaultGenerator(c10::Device(c10::kCUDA, card_));
    for (const IValue& argument : arguments_) {
      generator = argument.isGenerator() ? argument.toGenerator() : generator;
    }
    return generator.current_seed() * 1000003 + generator.get_offset();
  }

  // A card computes half precision in float32 and rounds once. On a CPU that is also much quicker.
  Stack arguments_for_the_twin() const {
    bool keeps_types = is_copy_ || schema_.name().starts_with("aten::_flash_attention");
    auto widened = [&](const Tensor& tensor) {
      bool is_half = tensor.is_cuda() && c10::isReducedFloatingType(tensor.scalar_type());
      return is_half && !keeps_types ? on_host(tensor).to(c10::kFloat) : on_host(tensor);
    };
    Stack twin;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const IValue& argument = arguments_[index];
      const std::string& name = schema_.arguments()[index].name();
      if (argument.isGenerator()) {
        twin.emplace_back();
      } else if (argument.isDevice()) {
        twin.emplace_back(c10::Device(c10::kCPU));
      } else if (name == "half_to_float") {
        twin.emplace_back(false);
      } else if (name.ends_with("dtype") && argument.isInt() &&
                 c10::isReducedFloatingType(argument.toScalarType())) {
        twin.emplace_back(c10::kFloat);
      } else {
        twin.push_back(map_tensors(argument, widened));
      }
    }
    return twin;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const Stack arguments_;
  const bool is_copy_;
  int card_ = standin::current_card();
  std::optional<uint64_t> seed_;
};

class KernelWithValues : public c10::OperatorKernel {
 public:
  explicit KernelWithValues(c10::SafeKernelFunction real) : real_(std::move(real)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    // The outermost operator's twin computes everything, so inner ones need no values. Only the
    // size that nonzero finds matters to its callers' checks.
    if (standin::inside_operator() && op.schema().name() != "aten::nonzero") {
      real_.callBoxed(op, keys, stack);
      return;
    }
    bool was_inside = std::exchange(standin::inside_operator(), true);
    auto leave = c10::make_scope_exit([&] { standin::inside_operator() = was_inside; });
    Call call(op, *stack);
    call.touch_arguments();
    real_.callBoxed(op, keys, stack);
    call.compute_values(*stack);
    call.touch_results(*stack);
  }

 private:
  c10::SafeKernelFunction real_;
};

bool computes_values(const c10::FunctionSchema& schema) {
  for (const char* prefix : kWithoutValues) {
    if (schema.name().starts_with(prefix)) {
      return false;
    }
  }
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) {
      return false;  // a view
    }
  }
  return schema.name().starts_with("aten::");
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void standin_wrap_operators() {
  IgnoreWarnings ignore;  // that each kernel replaces another
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto names = dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::CUDA);
  for (const char* name : kComposites) {
    if (std::ranges::find(names, c10::OperatorName(name, "")) == names.end()) {
      names.emplace_back(name, "");
    }
  }
  // Never destroyed, because a handle takes its kernel away again.
  auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : names) {
    auto op = dispatcher.findSchema(name);
    if (op && computes_values(op->schema())) {
      auto real = op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA);
      auto boxed = c10::BoxedKernel::makeFromFunctor(std::make_unique<KernelWithValues>(real));
      handles.push_back(dispatcher.registerImpl(
          name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedKernel(boxed),
          std::nullopt, nullptr, "the stand-in"));
    }
  }
}
