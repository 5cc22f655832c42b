// When the C library's allocator keeps freed memory, and when it gives it back.
#pragma once

namespace sandpool::io {

/// By default each piece of a bulk transfer would be mapped afresh, and its page faults cost more than its copy.
void keep_freed_buffers();
/// Gives back what is free in every heap, except at the top of those of other threads than the first. It may be slow.
void trim_heaps();
/// Gives back what is free at the top of this thread's heap.
void trim_own_heap();

}  // namespace sandpool::io
