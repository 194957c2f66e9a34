//! Running a case in a process of its own, and measuring that process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::{env, fs, thread};

const ROLE: &str = "GPUGC_TEST_ROLE";

/// The role that this process was started in by `again`, if it was.
pub(crate) fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test again, alone.
pub(crate) fn again(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

/// Runs the command, and checks that its one test passed and that it exited cleanly and quietly.
#[track_caller]
pub(crate) fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("1 passed") && err.is_empty(), "{out}{err}");
}

/// For a case that measures the whole process, or leaves it unusable.
#[track_caller]
pub(crate) fn alone(case: impl FnOnce()) {
    if role().is_some() { case() } else { succeed(&mut again("alone")) }
}

struct Counting;

static HEAP_BYTES: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// What the process holds on the host. The last two are zero where there is no `/proc`.
#[derive(Debug)]
pub(crate) struct Footprint {
    heap_bytes: isize,
    resident_kib: isize,
    threads: isize,
}

impl Footprint {
    pub(crate) fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.map_or(0, |line| line.split_whitespace().next().unwrap().parse().unwrap())
        };
        Self {
            heap_bytes: HEAP_BYTES.load(Relaxed),
            resident_kib: field("VmRSS:"),
            threads: field("Threads:"),
        }
    }

    /// The heap may differ by what epochs have yet to free; resident memory is only there to catch
    /// what the driver leaks on our behalf.
    #[track_caller]
    pub(crate) fn assert_flat(&self) {
        let now = Self::now();
        let flat = now.heap_bytes - self.heap_bytes < 96 << 10
            && now.resident_kib - self.resident_kib < 32 << 10
            && now.threads <= self.threads;
        assert!(flat, "from {self:?} to {now:?}");
    }
}
