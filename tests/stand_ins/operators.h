// Queues every operator that touches memory which queued work still uses. The rest run at once,
// which no program can tell from their running in order.
#pragma once
#include "device.h"

namespace device {

inline thread_local bool rehearsing = false;

inline c10::IValue each_tensor(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value.toTensor();
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, each_tensor(list.get(i), change));
  return list;
}

inline Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors found;
  for (auto& value : values) each_tensor(value, [&](auto& t) { return found.push_back(t), t; });
  return found;
}

// The same memory, whatever becomes of the tensor's shape or its Python object.
inline at::Tensor same_memory(const at::Tensor& t) {
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  return t.variable_data();
}

inline bool writes(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Runs the operator on the memory as it stands, and on copies of what it writes, which gives its
// results their shapes. False if that did not do.
inline bool rehearse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  rehearsing = true;
  bool kept_shapes = true;
  try {
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
    for (size_t i = 0; i < stack.size(); ++i)
      if (writes(op.schema().arguments()[i]))
        stack[i] = each_tensor(stack[i], [&](auto& t) { return copies.emplace_back(t.clone(), t).first; });
    op.redispatchBoxed(keys, &stack);
    for (auto& [copy, original] : copies) {
      kept_shapes &= copy.sizes() == original.sizes();
      for (auto& result : stack)
        result = each_tensor(result, [&](auto& t) { return t.is_same(copy) ? original : t; });
    }
  } catch (const std::exception&) {
    kept_shapes = false;
  }
  rehearsing = false;
  return kept_shapes;
}

inline void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  // The device's own threads, and gloo's, are unknown to Python.
  if (state.asserted && PyGILState_GetThisThreadState()) check();
  if (!state.queued || rehearsing || !PyGILState_GetThisThreadState()) return op.redispatchBoxed(keys, stack);
  auto count = op.schema().arguments().size();
  torch::jit::Stack arguments(stack->end() - count, stack->end()), results = arguments;
  auto given = tensors_in(arguments);
  auto after = before_reading(storages_of(given));
  if (std::all_of(after.begin(), after.end(), [](auto& event) { return event->reached.load(); }))
    return op.redispatchBoxed(keys, stack);

  // item(), nonzero() and the like need the values on the host (torch's notes, "CUDA semantics").
  // Random numbers and batch statistics could not be rehearsed.
  bool needs_values = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
      op.hasTag(at::Tag::nondeterministic_seeded) || op.schema().name().find("batch_norm") != std::string::npos;
  // DDP reads its bookkeeping after a blocking copy of integers to the host (c10d/reducer.cpp).
  needs_values |= op.schema().name() == "aten::copy_" && !arguments[2].toBool() &&
      given[0].dtype() == given[1].dtype() && (given[0].dtype() == at::kLong || given[0].dtype() == at::kInt);
  bool queued = !needs_values && rehearse(op, keys, results);
  auto made = tensors_in(results);
  if (!queued || !std::all_of(made.begin(), made.end(), has_memory)) {
    wait_for(after);
    return op.redispatchBoxed(keys, stack);
  }
  for (auto& argument : arguments) argument = each_tensor(argument, same_memory);
  for (auto& t : made) given.push_back(t), t = same_memory(t);
  launch({current}, {}, given, true, [op, keys, arguments, made](Event end) {
    try {
      auto again = arguments;
      op.redispatchBoxed(keys, &again);
      auto real = tensors_in(again);
      for (size_t i = 0; i < made.size(); ++i)
        if (!real[i].is_alias_of(made[i])) made[i].copy_(real[i]);
    } catch (const std::exception&) {  // What an aborted call left may be no valid index.
    }
    end->reach();
  });
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

// A bad index raises nothing here: the kernel asserts when its turn comes (ATen/native/cuda/Indexing.cu).
inline void look_up(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto arguments = stack->end() - op.schema().arguments().size();
  auto table = arguments[0].toTensor(), indices = arguments[1].toTensor();
  Events ignored;
  if (!has_memory(indices) || table.dim() != 2 || in_use(storages_of({indices}), ignored))
    return intercept(op, keys, stack);
  auto valid = indices.clamp(0, table.size(0) - 1);
  if (valid.equal(indices)) return intercept(op, keys, stack);
  arguments[1] = valid;
  intercept(op, keys, stack);
  launch({current}, {}, {stack->back().toTensor()}, true, [](Event end) {
    state.asserted = true;
    end->reach();
  });
}

inline bool touches_values(const c10::OperatorHandle& op) {
  auto& schema = op.schema();
  auto& name = schema.name();
  bool view = op.hasTag(at::Tag::inplace_view) || name.find("unsafe_") != std::string::npos;
  for (auto& result : schema.returns()) view |= result.alias_info() && !writes(result);
  bool shape_only = name.ends_with("_like") || name.starts_with("aten::new_") || name.starts_with("aten::sym_") ||
      name.starts_with("aten::is_") || name == "aten::record_stream";
  return !view && !shape_only;
}

inline void install() {
  using Key = c10::DispatchKey;
  new c10::impl::DeviceGuardImplRegistrar(NAME.type(), new ForFutures);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", Key::BackendSelect, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(Key::BackendSelect)) continue;
    bool runs = op->hasKernelForDispatchKey(Key::CPU) || op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional);
    if (c10::toString(name) == "aten::embedding")
      library.impl("aten::embedding", torch::CppFunction::makeFromBoxedFunction<&look_up>());
    else if (runs && touches_values(*op))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&intercept>());
  }
}

}  // namespace device
