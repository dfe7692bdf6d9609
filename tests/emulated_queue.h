// Stands in for export/launch.cuh, so that an exported file's host code launches on the emulator.
extern "C" const char* emulator_launch(void* kernel, const void* arguments, int blocks, int threads, int shared_bytes,
                                       const void* spans, int span_count, int seed);

extern "C" {
const void* allowed_spans;
int span_count;
}

namespace voxfuse {

struct Queue {
  void* stream;
  const char* failure = nullptr;

  int multiprocessors() { return 4; }

  template <class Arguments>
  void launch(void (*kernel)(const Arguments&), long long blocks, int threads, int shared_bytes, Arguments arguments) {
    if (failure && *failure) return;  // the emulator gives an empty text for success
    failure = emulator_launch((void*)kernel, &arguments, blocks, threads, shared_bytes, allowed_spans, span_count, 0);
  }
};

}  // namespace voxfuse
