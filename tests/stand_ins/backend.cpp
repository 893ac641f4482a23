// A backend with NCCL's ways, whose kernels are calls of gloo's.
//
// PGNCCL is torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp. Other files named here are NCCL's.
#include <signal.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include "operators.h"

namespace {

using namespace c10d;
using namespace device;
using namespace std::chrono_literals;
using WorkPtr = c10::intrusive_ptr<Work>;
using Lists = std::vector<Tensors>;
using Start = std::function<WorkPtr()>;

template <class F>
void poll(F done) {
  without_gil([&] {
    while (!done()) std::this_thread::sleep_for(1ms);
  });
}

// The kernels that have begun on any communicator.
auto& kernels_mutex = *new std::mutex;
auto& kernels = *new std::map<Event, const void*>;

int setting(const char* name, int otherwise) {
  auto* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

struct Communicator {
  int64_t stream = take_stream();
  // A peer's socket has closed (socket.cc, proxy.cc).
  std::atomic<bool> failed{false};

  ~Communicator() {
    std::lock_guard lock(state.mutex);
    state.taken.erase(stream);
  }
};

// torch's watchdog, where it has been told not to end the process (PGNCCL, Watchdog).
struct Watchdog {
  bool on = !setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3);
  bool rethrows = setting("TORCH_NCCL_RETHROW_CUDA_ERRORS", 1);
  std::chrono::milliseconds pause{4 * setting("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15000)};
  std::atomic<Clock::time_point> wakes{};
  // The group's first error, which is also noted for a call that returned no work (runLoop).
  std::atomic<ErrorType> error{ErrorType::SUCCESS};

  // For a call that failed or timed out it sleeps, holding the mutex that new calls need (runLoop).
  void notice_failure(ErrorType kind) {
    auto none = ErrorType::SUCCESS;
    error.compare_exchange_strong(none, kind);
    if (on) wakes = std::max(wakes.load(), Clock::now()) + pause;
  }
  // Its query of a call's event throws, and nothing catches that (run).
  void notice_device_error() {
    if (on && rethrows) std::abort();
  }
};

struct QueuedWork : Work {
  Event end;
  bool barrier;
  c10::intrusive_ptr<c10::ivalue::Future> promised;
  std::shared_ptr<Communicator> communicator;
  std::atomic<bool> failed{false};

  QueuedWork(Event end, bool barrier, const Tensors& outputs, std::shared_ptr<Communicator> communicator)
      : end(end), barrier(barrier), promised(future(communicator->stream, outputs)), communicator(communicator) {}
  // It is also true after an error, while the kernel still spins (PGNCCL, WorkNCCL::isCompleted).
  bool isCompleted() override {
    if (communicator->failed && !end->reached) failed = true;
    return failed || (check(), end->reached);
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    auto result = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
    if (failed || end->reached) result->markCompleted(int64_t(failed ? WorkResult::COMM_ERROR : WorkResult::SUCCESS));
    return result;
  }
  // The future is complete from the start (PGNCCL, collective).
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return promised; }
  Tensors result() override { return promised->value().toTensorVector(); }
  // The stream waits, and the host only for a barrier or with a timeout (PGNCCL, WorkNCCL::wait).
  bool wait(std::chrono::milliseconds timeout) override {
    follow(current, end);
    auto deadline = Clock::now() + timeout;
    if (timeout != kNoTimeout) poll([&] { return end->reached || Clock::now() > deadline; });
    TORCH_CHECK_WITH(DistBackendError, timeout == kNoTimeout || end->reached, "The wait timed out.");
    TORCH_CHECK_WITH(DistBackendError, !failed, "NCCL error: remote process exited or there was a network error");
    if (barrier) wait_for(tail(current));
    return true;
  }
};

// One launch: a call, or all those of a batch.
struct Kernel {
  std::vector<Start> starts;
  Tensors touched, outputs;
  // What must be connected first, and with which ranks.
  std::map<std::string, std::vector<int>> connections;
};

struct Queued : Backend {
  c10::intrusive_ptr<Backend> gloo;
  c10::intrusive_ptr<Store> store;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);
  std::atomic<int> connecting{0};
  std::set<std::string> connected;
  std::map<int, std::shared_ptr<Communicator>> communicators;
  std::shared_ptr<Watchdog> watchdog = std::make_shared<Watchdog>();
  std::chrono::milliseconds timeout;
  std::optional<Kernel> batch;
  bool can_abort, pairs_apart;

  Queued(c10::intrusive_ptr<Backend> gloo, c10::intrusive_ptr<Store> store, std::chrono::milliseconds timeout,
         bool can_abort, bool pairs_apart)
      : Backend(gloo->getRank(), gloo->getSize()), gloo(gloo), store(store), timeout(timeout), can_abort(can_abort),
        pairs_apart(pairs_apart) {
    store->set(c10::str("pid/", rank_), std::to_string(getpid()));
  }
  const std::string getBackendName() const override { return "queued"; }
  bool supportsCoalescing() const override { return true; }
  ErrorType getError() override { return watchdog->error; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }

  std::vector<int> everyone() const {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  // A first use blocks the host until the peers' hosts have come to theirs, and nothing ends that
  // wait (init.cc, ncclCommInitRank; group.cc, groupLaunch; transport.cc, ncclTransportP2pSetup).
  void connect(const Kernel& kernel) {
    std::vector<std::string> awaited;
    for (auto& [name, ranks] : kernel.connections) {
      if (!connected.insert(name).second) continue;
      store->set(c10::str(name, "/", rank_), "");
      for (int rank : ranks) awaited.push_back(c10::str(name, "/", rank));
    }
    if (awaited.empty()) return;
    ++connecting;
    poll([&] { return store->check(awaited); });
    --connecting;
  }

  // `peer` is -1 for the group's own communicator.
  WorkPtr enqueue(Kernel kernel, int peer, bool async, bool barrier = false) {
    TORCH_CHECK_WITH(DistBackendError, !*aborted, "The communicator was aborted.");
    if (batch) {
      // Nothing starts before the batch ends, and there is no work (PGNCCL, coalescing_state_).
      batch->starts.insert(batch->starts.end(), kernel.starts.begin(), kernel.starts.end());
      batch->touched.insert(batch->touched.end(), kernel.touched.begin(), kernel.touched.end());
      batch->connections.merge(kernel.connections);
      return nullptr;
    }
    // A communicator is made at its first use (PGNCCL, initNCCLComm).
    if (peer < 0) kernel.connections["init"] = everyone();
    connect(kernel);
    if (Clock::now() < watchdog->wakes.load()) poll([&] { return Clock::now() > watchdog->wakes.load(); });
    auto& communicator = communicators[peer];
    if (!communicator) communicator = std::make_shared<Communicator>();
    auto own = communicator->stream;
    // A blocking call runs on the current stream, and any other on the communicator's, which
    // first follows the current one (PGNCCL, collective and syncStream).
    auto on = async ? std::vector{own} : std::vector{own, current};
    auto end = launch(on, tail(current), kernel.touched, false,
                      [starts = kernel.starts, aborted = aborted, communicator = communicator, watchdog = watchdog,
                       deadline = Clock::now() + timeout, nccl = can_abort](Event end) {
      if (state.asserted) return watchdog->notice_device_error(), end->reach();
      {
        // After an abort a kernel just exits, and its stream runs on (device/primitives.h, checkAbort).
        std::lock_guard lock(kernels_mutex);
        if (*aborted) return end->reach();
        kernels[end] = aborted.get();
      }
      try {
        std::vector<WorkPtr> works;
        for (auto& start : starts) works.push_back(start());
        for (auto& work : works) work->wait();
        if (nccl && Clock::now() > deadline) watchdog->notice_failure(ErrorType::TIMEOUT);
        end->reach();
      } catch (const std::exception&) {
        // A kernel whose peer is gone spins until it is aborted (the same).
        if (nccl && !*aborted) communicator->failed = true, watchdog->notice_failure(ErrorType::COMM_ERROR);
      }
      end->wait();
      std::lock_guard lock(kernels_mutex);
      kernels.erase(end);
    });
    if (async) return c10::make_intrusive<QueuedWork>(end, barrier, kernel.outputs, communicator);
    // A blocking call has no work, and only a barrier waits for it (PGNCCL, barrier).
    // The rewritten backend has one, whose wait does that (c10d/nccl2/WorkNCCL.hpp).
    if (!pairs_apart) return c10::make_intrusive<QueuedWork>(end, barrier, kernel.outputs, communicator);
    if (barrier) wait_for(tail(current));
    return nullptr;
  }

  // Replaces the tensors with aliases that a kernel may keep.
  static void keep(Kernel& kernel, at::Tensor& t, bool output) {
    // PGNCCL, check_gpu_single_tensor.
    TORCH_CHECK_VALUE(!t.is_sparse() && t.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    if (output) kernel.outputs.push_back(t);
    kernel.touched.push_back(t = same_memory(t));
  }
  template <class T>
  static void keep(Kernel& kernel, std::vector<T>& list, bool output) {
    for (auto& item : list) keep(kernel, item, output);
  }

  // A collective also refuses a transposed tensor, which a message takes (the same).
  static const Tensors& contiguous(const Tensors& tensors) {
    for (auto& t : tensors)
      TORCH_CHECK_VALUE(!t.is_sparse() && t.is_contiguous(t.suggest_memory_format()), "Tensors must be contiguous");
    return tensors;
  }

  // Only the root has a list, and so only the root refuses it (PGNCCL, gather and scatter).
  void check_list(const Lists& lists, const at::Tensor& own, int root) const {
    if (rank_ != root) return;
    TORCH_CHECK_VALUE(lists.size() == 1 && int(lists[0].size()) == size_, "Incorrect list size");
    for (auto& t : lists[0])
      TORCH_CHECK_VALUE(t.dtype() == own.dtype() && t.sizes() == own.sizes(), "invalid tensor type or size");
  }

  void connect_pair(Kernel& kernel, int src, int dst, const char* communicator = "group") {
    if (src != dst && (src == rank_ || dst == rank_))
      kernel.connections[c10::str(communicator, src, ">", dst)] = {src, dst};
  }

  template <class Out, class In, class Options, class F>
  WorkPtr collective(Out out, In in, const Options& options, F call, Kernel kernel = {}) {
    keep(kernel, out, true);
    keep(kernel, in, false);
    // The size decides the algorithm, which is connected at its first use unless that is turned
    // off (init.cc, RuntimeConnect; group.cc, ncclCollPreconnectFunc).
    auto* lazy = std::getenv("NCCL_RUNTIME_CONNECT");
    if (kernel.connections.empty() && !kernel.touched.empty() && !(lazy && *lazy == '0'))
      kernel.connections[kernel.touched[0].nbytes() < 4096 ? "tree" : "ring"] = everyone();
    kernel.starts = {[gloo = gloo, out, in, options, call]() mutable { return call(*gloo, out, in, options); }};
    return enqueue(kernel, -1, options.asyncOp);
  }

  // gather, scatter and all_to_all are batches of messages (torch/csrc/cuda/nccl.cpp).
  Kernel messages(int src, int dst) {
    Kernel kernel;
    for (int from : src < 0 ? everyone() : std::vector{src})
      for (int to : dst < 0 ? everyone() : std::vector{dst}) connect_pair(kernel, from, to);
    return kernel;
  }

  // NCCL has no bitwise reductions (PGNCCL, getNcclReduceOp).
  template <class Options>
  static const Options& reducing(const Options& options) {
    auto op = options.reduceOp.op_;
    TORCH_CHECK_VALUE(op != ReduceOp::BAND && op != ReduceOp::BOR && op != ReduceOp::BXOR, "Cannot use a bitwise ReduceOp");
    return options;
  }

#define ON_GLOO(call) [=](Backend& gloo, auto& out, auto& in, auto& options) mutable { return gloo.call; }
  WorkPtr broadcast(Tensors& t, const BroadcastOptions& o) override {
    return collective(contiguous(t), Tensors{}, o, ON_GLOO(broadcast(out, options)));
  }
  WorkPtr allreduce(Tensors& t, const AllreduceOptions& o) override {
    return collective(contiguous(t), Tensors{}, reducing(o), ON_GLOO(allreduce(out, options)));
  }
  WorkPtr allreduce_coalesced(Tensors& t, const AllreduceCoalescedOptions& o) override {
    return collective(t, Tensors{}, reducing(o), ON_GLOO(allreduce_coalesced(out, options)));
  }
  WorkPtr reduce(Tensors& t, const ReduceOptions& o) override {
    return collective(contiguous(t), Tensors{}, reducing(o), ON_GLOO(reduce(out, options)));
  }
  WorkPtr allgather(Lists& to, Tensors& from, const AllgatherOptions& o) override {
    TORCH_CHECK_VALUE(int(to[0].size()) == size_, "all_gather needs an output for each rank");
    return collective(to, contiguous(from), o, ON_GLOO(allgather(out, in, options)));
  }
  WorkPtr _allgather_base(at::Tensor& to, at::Tensor& from, const AllgatherOptions& o) override {
    Tensors out{to}, in{from};
    return allgather_into_tensor_coalesced(out, in, o);
  }
  // NCCL counts elements, whatever the shapes (PGNCCL, _allgather_base and _reduce_scatter_base).
  static Tensors flat(Tensors parts, const Tensors& wholes = {}, int ranks = 0) {
    for (size_t i = 0; i < parts.size(); ++i) {
      TORCH_CHECK_VALUE(!ranks || parts[i].numel() * ranks == wholes[i].numel(), "The whole must be world_size times a part");
      parts[i] = parts[i].view(-1);
    }
    return parts;
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& to, Tensors& from, const AllgatherOptions& o) override {
    return collective(flat(to), flat(from, to, size_), o, ON_GLOO(allgather_into_tensor_coalesced(out, in, options)));
  }
  WorkPtr reduce_scatter(Tensors& to, Lists& from, const ReduceScatterOptions& o) override {
    TORCH_CHECK_VALUE(int(from[0].size()) == size_, "reduce_scatter needs an input for each rank");
    return collective(contiguous(to), from, reducing(o), ON_GLOO(reduce_scatter(out, in, options)));
  }
  WorkPtr _reduce_scatter_base(at::Tensor& to, at::Tensor& from, const ReduceScatterOptions& o) override {
    Tensors out{to}, in{from};
    return reduce_scatter_tensor_coalesced(out, in, o);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from, const ReduceScatterOptions& o) override {
    return collective(flat(to, from, size_), flat(from), reducing(o), ON_GLOO(reduce_scatter_tensor_coalesced(out, in, options)));
  }
  WorkPtr gather(Lists& to, Tensors& from, const GatherOptions& o) override {
    check_list(to, from[0], o.rootRank);
    return collective(to, contiguous(from), o, ON_GLOO(gather(out, in, options)), messages(-1, o.rootRank));
  }
  WorkPtr scatter(Tensors& to, Lists& from, const ScatterOptions& o) override {
    check_list(from, to[0], o.rootRank);
    return collective(to, from, o, ON_GLOO(scatter(out, in, options)), messages(o.rootRank, -1));
  }
  WorkPtr alltoall_base(at::Tensor& to, at::Tensor& from, std::vector<int64_t>& to_rows,
                        std::vector<int64_t>& from_rows, const AllToAllOptions& o) override {
    contiguous({to, from});
    // torch/csrc/distributed/c10d/Utils.hpp, checkSplitSizes.
    for (auto [t, rows] : {std::pair{to, to_rows}, {from, from_rows}})
      TORCH_CHECK(rows.empty() ? t.size(0) % size_ == 0 : int(rows.size()) == size_ && c10::sum_integers(rows) == t.size(0),
                  "The split sizes do not match dim 0");
    return collective(to, from, o, ON_GLOO(alltoall_base(out, in, to_rows, from_rows, options)), messages(-1, -1));
  }
  WorkPtr alltoall(Tensors& to, Tensors& from, const AllToAllOptions& o) override {
    TORCH_CHECK_VALUE(int(to.size()) == size_ && int(from.size()) == size_, "all_to_all needs a tensor for each rank");
    auto kernel = messages(-1, -1);
    Tensors out = contiguous(to), in = contiguous(from);
    keep(kernel, out, true);
    keep(kernel, in, false);
    for (int peer : everyone()) {
      if (peer != rank_) kernel.starts.push_back(message(out[peer], peer, false, 2));
      if (peer != rank_) kernel.starts.push_back(message(in[peer], peer, true, 2));
    }
    kernel.starts.push_back([mine = out[rank_], own = in[rank_]] {
      mine.view(-1).copy_(own.view(-1));
      auto done = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
      done->markCompleted();
      return Work::create_from_future(done);
    });
    return enqueue(kernel, -1, o.asyncOp);
  }
  WorkPtr barrier(const BarrierOptions& o) override {
    return enqueue({{[gloo = gloo] { return gloo->barrier(); }}}, -1, o.asyncOp, true);
  }

  Start message(const at::Tensor& t, int peer, bool sending, int tag) {
    return [gloo = gloo, memory = Tensors{t.as_strided({t.numel()}, {1})}, peer, sending, tag]() mutable {
      return sending ? gloo->send(memory, peer, tag) : gloo->recv(memory, peer, tag);
    };
  }
  // Tags are ignored. A message outside a batch has a communicator and a stream that are its
  // pair's, so it never meets one inside a batch (PGNCCL, send, recv and pointToPoint). The
  // rewritten backend has one for everything (c10d/nccl2/ProcessGroupNCCLLazy.hpp).
  WorkPtr point_to_point(Tensors t, int peer, bool sending) {
    Kernel kernel;
    keep(kernel, t, true);
    bool apart = pairs_apart && !batch;
    connect_pair(kernel, sending ? rank_ : peer, sending ? peer : rank_, apart ? "pair" : "group");
    kernel.starts = {message(t[0], peer, sending, apart ? 0 : 1)};
    return enqueue(kernel, apart ? peer : -1, true);
  }
  WorkPtr send(Tensors& t, int peer, int) override { return point_to_point(t, peer, true); }
  WorkPtr recv(Tensors& t, int peer, int) override { return point_to_point(t, peer, false); }

  void startCoalescing() override {
    TORCH_CHECK(!batch, "A batch was left open.");
    batch.emplace();
  }
  WorkPtr endCoalescing() override {
    auto kernel = *std::exchange(batch, std::nullopt);
    return kernel.starts.empty() ? nullptr : enqueue(kernel, -1, true);
  }

  void abort() override {
    if (!can_abort || aborted->exchange(true)) return;
    // No thread may be inside a call (NCCL's user guide, "Fault Tolerance").
    if (connecting) std::abort();
    store->set(c10::str("aborted/", rank_), "");
    // An abort waits for the other ranks of the machine to abort too (NVIDIA/nccl issue 863).
    for (int rank : everyone()) {
      auto pid = std::stoi(store->get_to_str(c10::str("pid/", rank)));
      poll([&] { return kill(pid, 0) || store->check({c10::str("aborted/", rank)}); });
    }
    // A receive that times out is the one way to close gloo's connections, and so end its threads.
    for (int rank : everyone()) try {
      Tensors nothing{at::empty({1})};
      if (rank != rank_) gloo->recv(nothing, rank, 3)->wait(1ms);
    } catch (const std::exception&) {
    }
    // It frees memory, which waits for the kernels of other communicators (NVIDIA/nccl issue 1013).
    poll([&] {
      std::lock_guard lock(kernels_mutex);
      for (auto& [end, communicator] : kernels)
        if (communicator == aborted.get()) end->reach();
      return std::all_of(kernels.begin(), kernels.end(), [](auto& kernel) { return kernel.first->reached.load(); });
    });
  }
};

}  // namespace

PYBIND11_MODULE(queued_native, m) {
  namespace py = pybind11;
  py::class_<Mark, Event>(m, "Mark")
      .def_property_readonly("reached", [](Mark& mark) { return mark.reached.load(); })
      .def("wait", [](Event mark) { wait_for({mark}); })
      .def("until", [](Mark& a, Mark& b) { return std::chrono::duration<double>(b.time - a.time).count(); });
  m.def("install", &install);
  m.def("backend", [](c10::intrusive_ptr<Backend> gloo, c10::intrusive_ptr<Store> store, double seconds, bool can_abort,
                      bool pairs_apart) {
    std::chrono::milliseconds timeout(int64_t(1000 * seconds));
    return c10::intrusive_ptr<Backend>(c10::make_intrusive<Queued>(gloo, store, timeout, can_abort, pairs_apart));
  });
  m.def("error", [](c10::intrusive_ptr<Backend> backend) { return backend->getError(); });
  m.def("check", &check);
  m.def("new_stream", &new_stream);
  m.def("current_stream", [] { return current; });
  m.def("set_stream", [](int64_t stream) { current = stream; });
  m.def("record", &record);
  m.def("follow", &follow);
  m.def("synchronize", &synchronize);
  m.def("occupy", [](double seconds) {
    launch({current}, {}, {}, true, [seconds](Event end) {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      end->reach();
    });
  });
  m.def("await_values", [](const at::Tensor& t, bool keep_gil) {
    auto after = before_reading(storages_of({t}));
    if (!keep_gil) wait_for(after);
    for (auto& event : after) event->wait();
    check();
  });
  m.def("await_unused", [](const c10::Storage& storage) {
    poll([&] {
      Events ignored;
      return !in_use({storage}, ignored);
    });
  });
}
