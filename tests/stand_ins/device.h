// A device with streams, played by threads over CPU memory.
//
// "Streams" is the chapter "Asynchronous Concurrent Execution" of the CUDA C++ Programming Guide.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <condition_variable>
#include <map>
#include <set>
#include <thread>

namespace device {

using Tensors = std::vector<at::Tensor>;
using Clock = std::chrono::steady_clock;

// Native code: no signal handler runs, and other Python threads do.
template <class F>
void without_gil(F wait) {
  if (!PyGILState_Check()) return wait();
  pybind11::gil_scoped_release released;
  wait();
}

// The end of one piece of queued work.
struct Mark {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> reached{false};
  Clock::time_point time;

  void reach() {
    std::lock_guard lock(mutex);
    if (!reached) time = Clock::now();
    reached = true;
    changed.notify_all();
  }
  void wait() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return reached.load(); });
  }
};
using Event = std::shared_ptr<Mark>;
using Events = std::vector<Event>;

// Queued work that touches a storage. A call on a communicator orders nothing by that alone: to
// use its result without waiting for it is a race, as on a GPU.
struct Use {
  Event end;
  bool orders;
};

struct State {
  std::recursive_mutex mutex;
  std::map<int64_t, Event> tails;
  std::map<const c10::StorageImpl*, std::vector<Use>> uses;
  std::atomic<int64_t> queued{0};
  // For each priority, how many streams its pool has handed out.
  std::atomic<int64_t> handed[4]{};
  // The streams that communicators have.
  std::set<int64_t> taken;
  std::atomic<bool> asserted{false};
};
inline State& state = *new State;  // Detached threads outlive static destructors.
inline thread_local int64_t current = 0;

// Each priority has 32 streams, which are handed out in turn (c10/cuda/CUDAStream.h, "Stream pool note").
inline constexpr int64_t POOL = 32;
inline int64_t new_stream(int priority = 0) {
  int pool = std::clamp(-priority, 0, 3);
  return 1 + pool * POOL + state.handed[pool]++ % POOL;
}

// From the same pool. Unlike in torch, two communicators never get the same one, or a test would
// depend on how many groups the earlier ones had made.
inline int64_t take_stream() {
  std::lock_guard lock(state.mutex);
  for (int64_t tries = 0;; ++tries) {
    auto stream = tries < POOL ? new_stream() : 4 * POOL + tries;
    if (state.taken.insert(stream).second) return stream;
  }
}

// After a kernel's assert, every call fails until the process ends (CUDA's runtime API, cudaErrorAssert).
inline void check() {
  if (state.asserted)
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 710, "CUDA error: device-side assert triggered");
}

inline Events tail(int64_t stream) {
  std::lock_guard lock(state.mutex);
  auto found = state.tails.find(stream);
  return found == state.tails.end() ? Events{} : Events{found->second};
}

inline void wait_for(const Events& events) {
  without_gil([&] {
    for (auto& event : events) {
      std::unique_lock lock(event->mutex);
      while (!event->reached && !state.asserted) event->changed.wait_for(lock, std::chrono::milliseconds(50));
    }
  });
  check();
}

inline bool has_memory(const at::Tensor& t) {
  return t.defined() && t.is_cpu() && t.has_storage() && !t.is_nested();
}

// Whether any of these storages is in use. Adds the uses that later work has to follow.
inline bool in_use(const std::vector<c10::Storage>& storages, Events& after) {
  std::lock_guard lock(state.mutex);
  bool any = false;
  for (auto& storage : storages) {
    auto found = state.uses.find(storage.unsafeGetStorageImpl());
    if (found == state.uses.end()) continue;
    for (auto& use : found->second) {
      if (use.end->reached) continue;
      any = true;
      if (use.orders) after.push_back(use.end);
    }
  }
  return any;
}

inline std::vector<c10::Storage> storages_of(const Tensors& tensors) {
  std::vector<c10::Storage> storages;
  for (auto& t : tensors)
    if (has_memory(t)) storages.push_back(t.storage());
  return storages;
}

// Puts `work` at the end of `streams`. It must reach the mark that it is given.
inline Event launch(const std::vector<int64_t>& streams, Events after, const Tensors& touched,
                    bool orders, std::function<void(Event)> work) {
  // A launch blocks the host once about 1,024 are pending (Streams).
  while (check(), state.queued > 1024)
    without_gil([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  auto end = std::make_shared<Mark>();
  auto storages = storages_of(touched);
  std::lock_guard lock(state.mutex);
  in_use(storages, after);
  for (auto stream : streams)
    for (auto& event : tail(stream)) after.push_back(event);
  std::erase_if(after, [](auto& event) { return event->reached.load(); });
  if (after.empty() && !work) return end->reach(), end;
  for (auto stream : streams) state.tails[stream] = end;
  for (auto& storage : storages) state.uses[storage.unsafeGetStorageImpl()].push_back({end, orders});
  ++state.queued;
  std::thread([streams, after, end, storages, work = std::move(work)] {
    for (auto& event : after) event->wait();
    at::AutoDispatchBelowADInplaceOrView plain;
    work ? work(end) : end->reach();
    end->wait();
    --state.queued;
    std::lock_guard lock(state.mutex);
    for (auto stream : streams)
      if (auto found = state.tails.find(stream); found != state.tails.end() && found->second == end)
        state.tails.erase(found);
    for (auto& storage : storages) {
      auto& uses = state.uses[storage.unsafeGetStorageImpl()];
      std::erase_if(uses, [](auto& use) { return use.end->reached.load(); });
      if (uses.empty()) state.uses.erase(storage.unsafeGetStorageImpl());
    }
  }).detach();
  return end;
}

inline Event record(int64_t stream) { return launch({stream}, {}, {}, false, nullptr); }
inline void follow(int64_t stream, const Event& event) { launch({stream}, {event}, {}, false, nullptr); }

// What a copy to the host waits for: the current stream (Streams). A storage that no queued work
// touches stands for one on the host.
inline Events before_reading(const std::vector<c10::Storage>& storages) {
  Events after = tail(current);
  return in_use(storages, after) ? after : Events{};
}

inline void synchronize() {
  Events all;
  {
    std::lock_guard lock(state.mutex);
    for (auto& entry : state.tails) all.push_back(entry.second);
  }
  wait_for(all);
}

// Lets torch's own Future treat these streams as it does CUDA's: a callback runs on a stream that
// follows the call, and wait() makes the current stream follow it (ATen/core/ivalue_inl.h).
inline const c10::Device NAME{c10::DeviceType::OPENCL, 0};

struct ForFutures final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, NAME, id); }
  c10::DeviceType type() const override { return NAME.type(); }
  c10::Device exchangeDevice(c10::Device) const override { return NAME; }
  c10::Device getDevice() const override { return NAME; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(new_stream()); }
  c10::Stream exchangeStream(c10::Stream s) const override { return stream(std::exchange(current, s.id())); }
  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    *event = new Event(device::record(s.id()));
  }
  void block(void* event, const c10::Stream& s) const override { follow(s.id(), *static_cast<Event*>(event)); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

// A future that is complete at once, and stands for the present end of `stream`.
inline c10::intrusive_ptr<c10::ivalue::Future> future(int64_t stream, const Tensors& value) {
  static auto& on_device = *new c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, NAME));
  auto made = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{NAME});
  auto previous = std::exchange(current, stream);
  made->markCompleted(value, std::vector{on_device.getWeakStorageImpl()});
  current = previous;
  return made;
}

}  // namespace device
