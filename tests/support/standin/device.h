// What the parts of the stand-in share: the way in which work reaches its one device.

#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

struct CUstream_st;

namespace standin {

using Stream = CUstream_st *;
using Work = std::function<void()>;
using Lock = std::lock_guard<std::recursive_mutex>;

// One entry of a stream or a graph. Without a `kind` it is the stand-in's own arithmetic, and is never logged.
struct Step {
  const char *kind = nullptr, *name = "";
  size_t bytes = 0;
  Work work;
};

struct Extent {
  unsigned x, y, z;
};

// Functions that give an `int` give a CUDA status. The runtime and the driver agree on the codes that we use.
int submit(Stream, Step);
int launch(Stream, const char *name, Extent grid, Extent block, Work = nullptr);
int synchronize(Stream);
int synchronize_device();
int refuse(int status, const std::string &why);
int refuse_in_capture(const char *call);
const char *explain(int status);
bool is_capturing(Stream);
bool is_on_device(const void *);
void stall(Stream);
void fault(const std::string &why);  // the next wait for the device reports it

extern std::recursive_mutex &mutex;
extern bool has_numbers;
extern void (*isolated)(const Work &);  // runs work apart from the modes of the thread that happens to run it

// How many ATen ops this thread is inside, and how many of their kernels still lack numbers.
extern thread_local int open_ops, uncomputed;

}  // namespace standin
