// Files that voxfuse 0.1.0 exported call these by names that common/ptx.cuh and common/base.cuh no longer have.
// `voxfuse check` runs such files on the emulator, so each name that is changed there needs a line here.
#pragma once

namespace voxfuse {

inline void publish_shared() { fence_async_proxy(); }

}  // namespace voxfuse
