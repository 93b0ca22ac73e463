// What all the stand-in libraries share: the card, the clocks of its streams, its memory, and the counters.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace machine {

struct Card {
  const char* name;
  int major, minor;  // the compute capability
  int multiprocessors;
  int shared_bytes_per_multiprocessor, shared_bytes_per_block, l2_bytes;
  int clock_khz, memory_clock_khz, memory_bus_bits;
  size_t memory_mib;
  double pcie_bytes_per_second;
};

const Card& card();
int card_count();
int attribute(int which);  // by the numbers that CUdevice_attribute and cudaDeviceAttr share
int& current_device();     // of the calling thread
bool has_fault(const char* name);
void count(const std::string& name, double amount = 1);

// A CUDA graph is only the number of kernels in it.
struct Graph {
  long kernels = 0;
};

// How far a stream has been filled. An event is a copy of this.
struct Mark {
  double time = 0;   // at which the queued work ends
  long kernels = 0;  // how many the queued work comes after, on any stream
};

struct Stream {
  Mark end;
  Graph* capture = nullptr;  // while set, kernels go into this graph
  std::atomic<long> pending_callbacks{0};
};

Stream* new_stream();
Stream& stream_of(void* handle);
Mark record(void* stream);
void wait_for_mark(void* stream, const Mark& mark);  // the stream waits, and the host goes on
bool is_reached(const Mark& mark);
void sleep_until(const Mark& mark);
void synchronize(void* stream);
void synchronize_all();

void launch(void* stream, long kernels = 1);
void allreduce(void* stream, size_t bytes);
void call_when_reached(void* stream, void (*callback)(void*), void* data);

size_t total_bytes();
size_t free_bytes();
bool take_memory(size_t bytes);
void give_back_memory(size_t bytes);

// Address ranges. Those of the device cannot be touched, so code that mistook one for the host's would crash.
enum class Memory { kPageable, kPinned, kDevice };
struct Range {
  size_t start = 0, bytes = 0;
  Memory kind = Memory::kPageable;
};
void* new_range(size_t bytes, Memory kind);
void add_range(const Range& range);
Range remove_range(size_t start);
Range range_of(size_t address);

void copy_to_device(void* stream, size_t device, const void* host, size_t bytes);
void copy_to_host(void* stream, void* host, size_t device, size_t bytes);
void clear(void* stream, size_t device);

}  // namespace machine
