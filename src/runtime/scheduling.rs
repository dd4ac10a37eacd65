//! Hints to the kernel's scheduler about the threads that write and compress the log.

/// Asks that this thread run as soon as it wakes, though for no more time in all.
///
/// A commit wakes the writer three or four times, each for microseconds. Where it shares a core with
/// the connections, Linux would let them finish their time slice each time, with the disk idle. A
/// thread that asks for a shorter slice preempts them (since 6.12; older kernels ignore it), which
/// was measured to raise the QoS 1 rate on one core by about a quarter.
#[cfg(target_os = "linux")]
pub fn prefer_short_turns() {
    const SLICE_NS: u64 = 100_000;
    schedule(libc::SCHED_OTHER, libc::SCHED_FLAG_KEEP_POLICY, SLICE_NS);
}

/// Asks that this thread give way at once to every other that wants its core.
#[cfg(target_os = "linux")]
pub fn run_only_when_idle() {
    schedule(libc::SCHED_IDLE, 0, 0);
}

#[cfg(target_os = "linux")]
#[expect(
    unsafe_code,
    reason = "no safe wrapper of sched_setattr sets the slice"
)]
fn schedule(policy: libc::c_int, flags: libc::c_int, slice_ns: u64) {
    // On Linux this gives the priority of the calling thread.
    let Ok(nice) = rustix::process::getpriority_process(None) else {
        return;
    };
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy as u32,
        sched_flags: flags as u64,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: slice_ns,
        sched_deadline: 0,
        sched_period: 0,
    };
    let (this_thread, no_flags): (libc::pid_t, libc::c_uint) = (0, 0);
    // SAFETY: the kernel reads `size` bytes at the pointer, which is all of `attributes`. It writes
    // there only if it does not know the size, and every kernel knows this first version's.
    let _only_a_hint = unsafe {
        libc::syscall(
            libc::SYS_sched_setattr,
            this_thread,
            &raw const attributes,
            no_flags,
        )
    };
}

#[cfg(not(target_os = "linux"))]
pub fn prefer_short_turns() {}

#[cfg(not(target_os = "linux"))]
pub fn run_only_when_idle() {}
