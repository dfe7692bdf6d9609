// Stands in for launch.cuh, so that an exported file's host code launches its kernels on the emulator.
#pragma once

extern "C" const char* emulator_launch(void* kernel, const void* arguments, int blocks, int threads, int shared_bytes,
                                       const void* spans, int span_count, int seed);

static const void* allowed_spans;
static int allowed_span_count;

// Names the ranges of global memory that the next launches may touch. The emulator stops a kernel that leaves them.
extern "C" void allow_spans(const void* spans, int count) {
  allowed_spans = spans;
  allowed_span_count = count;
}

namespace voxfuse {

struct Queue {
  void* stream;
  const char* failure = nullptr;

  // A small number makes each persistent block take several work tiles, as it does on a GPU at full size.
  int multiprocessors() { return 4; }

  template <class Arguments>
  void launch(void (*kernel)(const Arguments&), long long blocks, int threads, int shared_bytes, Arguments arguments) {
    if (failure && *failure) return;  // The emulator returns an empty text for success.
    failure = emulator_launch((void*)kernel, &arguments, blocks, threads, shared_bytes, allowed_spans,
                              allowed_span_count, 0);
  }
};

}  // namespace voxfuse
