#include "machine.h"

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace machine {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kContextBytes = 400 * kMiB;
constexpr size_t kPageBytes = 2 * kMiB;
constexpr size_t kStagedBytes = 65536;  // the driver takes a pageable copy of up to this size without waiting
constexpr size_t kRememberedBytes = 8;
constexpr double kPageableBytesPerSecond = 10e9;
constexpr double kIdleSeconds = 1e-4;  // a longer gap between two kernels counts as running dry

const std::map<std::string, Card> kCards = {
    {"v100", {"Tesla V100-SXM2-16GB", 7, 0, 80, 98304, 98304, 6 << 20, 1530000, 877000, 4096, 16145, 12e9}},
    {"a100", {"NVIDIA A100-SXM4-40GB", 8, 0, 108, 167936, 166912, 40 << 20, 1410000, 1215000, 5120, 40442, 24e9}},
    {"h100", {"NVIDIA H100 80GB HBM3", 9, 0, 132, 233472, 232448, 50 << 20, 1980000, 2619000, 5120, 81007, 50e9}},
};

struct Callback {
  void (*function)(void*);
  void* data;
  Stream* stream;
};

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, double> counters;
  double kernel_seconds = 0;
  double allreduce_seconds_per_byte = 0;
  Stream default_stream;
  std::vector<Stream*> streams;
  std::multimap<double, Callback> callbacks;  // by the time at which each is due
  std::condition_variable_any callbacks_changed;
  std::map<size_t, Range> ranges;
  size_t used_bytes = kContextBytes;
  std::map<size_t, std::string> scalars;  // tf.data sends its buffer sizes to the device, and reads them back
};

State& state = *new State;  // never destroyed, since TensorFlow's threads outlive the destructors
using Lock = std::unique_lock<std::recursive_mutex>;

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

Mark occupy(Stream& stream, double seconds) {
  Lock lock(state.mutex);
  stream.end.time = std::max(stream.end.time, now()) + seconds;
  return stream.end;
}

void run_callbacks() {
  Lock lock(state.mutex);
  while (true) {
    if (state.callbacks.empty()) {
      state.callbacks_changed.wait(lock);
    } else if (double early = state.callbacks.begin()->first - now(); early > 0) {
      state.callbacks_changed.wait_for(lock, std::chrono::duration<double>(early));
    } else {
      Callback due = state.callbacks.extract(state.callbacks.begin()).mapped();
      lock.unlock();
      due.function(due.data);
      due.stream->pending_callbacks--;
      lock.lock();
    }
  }
}

// A copy from or to pageable memory holds up its caller until the stream has come to it.
void transfer(void* stream, const void* host, size_t bytes, bool to_host) {
  bool is_pinned = range_of(reinterpret_cast<size_t>(host)).kind == Memory::kPinned;
  count(to_host ? "copies_to_host" : "copies_to_device");
  if (bytes > kStagedBytes) count(is_pinned ? "large_pinned_copies" : "large_pageable_copies");
  Mark end = occupy(stream_of(stream), bytes / (is_pinned ? card().pcie_bytes_per_second : kPageableBytesPerSecond));
  if (!is_pinned && (to_host || bytes > kStagedBytes)) {
    count("blocking_copies");
    sleep_until(end);
  }
}

}  // namespace

const Card& card() { return kCards.at(setting("SIMULATED_GPU", "h100")); }

int card_count() { return std::stoi(setting("SIMULATED_GPUS", "1")); }

bool has_fault(const char* name) { return setting("SIMULATED_FAULT", "") == name; }

int& current_device() {
  static thread_local int device = 0;
  return device;
}

int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return card().clock_khz;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return card().memory_clock_khz;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return card().memory_bus_bits;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return card().l2_bytes;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card().minor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card().shared_bytes_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card().shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return card().major >= 8 ? 1024 : 0;
    default: return 0;
  }
}

void count(const std::string& name, double amount) {
  Lock lock(state.mutex);
  state.counters[name] += amount;
}

// Streams

Stream* new_stream() {
  Lock lock(state.mutex);
  return state.streams.emplace_back(new Stream);
}

Stream& stream_of(void* handle) {
  bool is_default = !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? state.default_stream : *static_cast<Stream*>(handle);
}

Mark record(void* stream) {
  Lock lock(state.mutex);
  return stream_of(stream).end;
}

void wait_for_mark(void* stream, const Mark& mark) {
  Lock lock(state.mutex);
  Mark& end = stream_of(stream).end;
  end.time = std::max(end.time, mark.time);
  end.kernels = std::max(end.kernels, mark.kernels);
}

bool is_reached(const Mark& mark) { return mark.time <= now(); }

void sleep_until(const Mark& mark) { std::this_thread::sleep_for(std::chrono::duration<double>(mark.time - now())); }

void synchronize(void* stream) {
  count("stream_synchronizations");
  sleep_until(record(stream));
  while (stream_of(stream).pending_callbacks) std::this_thread::yield();
}

void synchronize_all() {
  count("stream_synchronizations");
  Lock lock(state.mutex);
  Mark last;
  for (Stream* stream : state.streams) last.time = std::max(last.time, stream->end.time);
  lock.unlock();
  sleep_until(last);
}

void launch(void* handle, long kernels) {
  Lock lock(state.mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture) {
    stream.capture->kernels += kernels;
    return;
  }
  if (state.kernel_seconds && now() - stream.end.time > kIdleSeconds) count("ran_dry");
  count("submissions");
  count("kernels", kernels);
  stream.end.kernels += kernels;
  occupy(stream, kernels * state.kernel_seconds);
}

void allreduce(void* handle, size_t bytes) {
  Lock lock(state.mutex);
  Stream& stream = stream_of(handle);
  count("allreduces");
  count("allreduce_bytes", bytes);
  // An allreduce that waits for no more kernels than the one before it could have overlapped nothing more.
  static long awaited_kernels = 0;
  count("allreduces_with_own_stage", stream.end.kernels > awaited_kernels);
  awaited_kernels = stream.end.kernels;
  occupy(stream, bytes * state.allreduce_seconds_per_byte);
}

void call_when_reached(void* handle, void (*callback)(void*), void* data) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(run_callbacks).detach(); });
  Lock lock(state.mutex);
  Stream& stream = stream_of(handle);
  stream.pending_callbacks++;
  state.callbacks.insert({occupy(stream, 0).time, {callback, data, &stream}});
  state.callbacks_changed.notify_all();
}

// Memory

size_t total_bytes() { return card().memory_mib * kMiB; }

size_t free_bytes() { return total_bytes() - state.used_bytes; }

bool take_memory(size_t bytes) {
  Lock lock(state.mutex);
  if (bytes > free_bytes()) return false;
  state.used_bytes += bytes;
  return true;
}

void give_back_memory(size_t bytes) {
  Lock lock(state.mutex);
  state.used_bytes -= bytes;
}

void* new_range(size_t bytes, Memory kind) {
  int access = kind == Memory::kDevice ? PROT_NONE : PROT_READ | PROT_WRITE;
  void* pages = mmap(nullptr, bytes + kPageBytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  size_t start = (reinterpret_cast<size_t>(pages) + kPageBytes - 1) / kPageBytes * kPageBytes;
  add_range({start, bytes, kind});
  return reinterpret_cast<void*>(start);
}

void add_range(const Range& range) {
  Lock lock(state.mutex);
  state.ranges[range.start] = range;
}

Range remove_range(size_t start) {
  Lock lock(state.mutex);
  auto removed = state.ranges.extract(start);
  return removed ? removed.mapped() : Range{};
}

Range range_of(size_t address) {
  Lock lock(state.mutex);
  auto after = state.ranges.upper_bound(address);
  if (after == state.ranges.begin()) return {};
  const Range& range = std::prev(after)->second;
  return address < range.start + range.bytes ? range : Range{};
}

void copy_to_device(void* stream, size_t device, const void* host, size_t bytes) {
  transfer(stream, host, bytes, false);
  Lock lock(state.mutex);
  state.scalars[device].assign(static_cast<const char*>(host), bytes <= kRememberedBytes ? bytes : 0);
}

void copy_to_host(void* stream, void* host, size_t device, size_t bytes) {
  transfer(stream, host, bytes, true);
  Lock lock(state.mutex);
  std::memset(host, 0, bytes);
  if (const std::string& scalar = state.scalars[device]; scalar.size() == bytes) std::memcpy(host, scalar.data(), bytes);
}

void clear(void* stream, size_t device) {
  launch(stream);
  Lock lock(state.mutex);
  state.scalars.erase(device);
}

// What build.py and probe.py call

EXPORTED void simulated_count(const char* name) { count(name); }

// The counters as a JSON object.
EXPORTED const char* simulated_counters() {
  static std::string json;
  Lock lock(state.mutex);
  json = "{";
  for (const auto& [name, value] : state.counters) json += '"' + name + "\":" + std::to_string(value) + ',';
  json += "\"used_bytes\":" + std::to_string(state.used_bytes) + '}';
  return json.c_str();
}

EXPORTED void simulated_durations(double kernel_seconds, double allreduce_seconds_per_byte) {
  Lock lock(state.mutex);
  state.kernel_seconds = kernel_seconds;
  state.allreduce_seconds_per_byte = allreduce_seconds_per_byte;
}

}  // namespace machine
