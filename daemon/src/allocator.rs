//! Limits the memory that glibc's allocator retains after peak load. With other C libraries, these functions do
//! nothing.
#![cfg_attr(target_env = "gnu", expect(unsafe_code))]

/// Limits the number of malloc arenas. By default each thread gets its own, and cannot reuse memory freed in another.
pub fn limit_arenas() {
    // SAFETY: `mallopt` takes no pointer, and may be called at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Returns free heap memory to the operating system.
pub fn release_free_memory() {
    // SAFETY: `malloc_trim` takes no pointer, and may be called at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
