//! The host's virtual memory, and how much memory the process may have.

use std::path::{Path, PathBuf};
use std::{fs, io, ptr};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups};

use super::Address;
use crate::error::{Error, Result};

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub(super) const HUGE_PAGE: usize = 2 << 20;

pub(crate) fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// The machine's memory, or the tightest limit of the process's control groups if that is lower.
pub(crate) fn memory_limit() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let pages = usize::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) });
    let physical = pages.map_or(4 << 30, |pages| pages.saturating_mul(page_size()));
    let read = |file: &Path| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into();
    cgroup_limit(read).map_or(physical, |limit| limit.min(physical))
}

/// The tightest limit of the process's control groups and their ancestors, in cgroup v1 or v2.
/// `read` gives a file's text, which is empty if there is no such file.
fn cgroup_limit(read: impl Fn(&Path) -> String) -> Option<usize> {
    let groups = ProcessCGroups::from_buf_read(read("/proc/self/cgroup".as_ref()).as_bytes());
    let groups = groups.map_or(Vec::new(), |groups| groups.0);
    // A container's own group is here even if `/proc` is hidden.
    let mut directories = vec![PathBuf::from("/sys/fs/cgroup"), "/sys/fs/cgroup/memory".into()];
    let mounts = read("/proc/self/mountinfo".as_ref());
    for mount in mounts.lines().filter_map(|line| MountInfo::from_line(line).ok()) {
        directories.extend(groups.iter().filter_map(|group| ancestors(group, &mount)).flatten());
    }
    let limit_of = |directory: &PathBuf| {
        // Above `memory.high` the kernel throttles the group until it gives memory back.
        let own = ["memory.max", "memory.high", "memory.limit_in_bytes"];
        let own = own.map(|file| read(&directory.join(file)));
        // Version 1 also reports the limit of ancestors that the mount does not show.
        let stat = read(&directory.join("memory.stat"));
        let inherited =
            stat.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit"));
        let limits = own.iter().map(String::as_str).chain(inherited);
        limits.filter_map(|limit| limit.trim().parse().ok()).min()
    };
    directories.iter().filter_map(limit_of).min()
}

/// The directories from a group up to the mount point, if the mount shows the group's memory.
fn ancestors(group: &ProcessCGroup, mount: &MountInfo) -> Option<Vec<PathBuf>> {
    let shows_memory = match &*mount.fs_type {
        "cgroup2" => group.hierarchy == 0,
        "cgroup" => {
            mount.super_options.contains_key("memory")
                && group.controllers.iter().any(|controller| controller == "memory")
        }
        _ => false,
    };
    // The kernel writes these characters in octal, and systemd's names often have a backslash.
    let unescape = |path: &str| PathBuf::from(path.replace(r"\040", " ").replace(r"\134", r"\"));
    let below = Path::new(&group.pathname).strip_prefix(unescape(&mount.root)).ok()?;
    let mount_point = unescape(mount.mount_point.to_str()?);
    shows_memory.then(|| below.ancestors().map(|path| mount_point.join(path)).collect())
}

/// Addresses that fault when touched, until they are first committed.
pub(crate) fn reserve(len: usize) -> Option<Address> {
    map_anywhere(len, libc::PROT_NONE, ANONYMOUS)
}

/// Zeroed memory that costs nothing until it is touched.
pub(crate) fn allocate(len: usize) -> Option<Address> {
    map_anywhere(len, READ_WRITE, ANONYMOUS)
}

/// Zeroed memory for a driver to page-lock, which starts at a huge page.
///
/// A forked child does not inherit it. Otherwise a fork would copy all of it, or on older kernels
/// leave the device with the child's pages.
#[cfg(target_os = "linux")]
pub(super) fn allocate_for_device(len: usize) -> Option<Address> {
    let len = len.checked_next_multiple_of(page_size())?;
    let padded = len.checked_add(HUGE_PAGE)?;
    // All of it will be touched, so the kernel is to refuse a size that it could never back.
    let base = map_anywhere(padded, READ_WRITE, ANONYMOUS & !libc::MAP_NORESERVE)?;
    let start = base.next_multiple_of(HUGE_PAGE);
    // SAFETY: every range lies in the new mapping, which nothing refers to. Padding that cannot be
    // unmapped costs only addresses.
    unsafe {
        if libc::madvise(pointer(base).cast(), padded, libc::MADV_DONTFORK) != 0 {
            libc::munmap(pointer(base).cast(), padded);
            return None;
        }
        for padding in [base..start, start + len..base + padded] {
            if !padding.is_empty() {
                libc::munmap(pointer(padding.start).cast(), padding.len());
            }
        }
    }
    Some(start)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn allocate_for_device(_: usize) -> Option<Address> {
    None
}

/// Asks for huge pages, which fault in several times faster, wherever one fits in the slice.
pub(super) fn prefer_huge_pages(_bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    {
        let skipped = _bytes.as_ptr().align_offset(HUGE_PAGE).min(_bytes.len());
        let (start, len) = (_bytes[skipped..].as_mut_ptr(), _bytes.len() - skipped);
        // SAFETY: the range lies in the slice. This is only advice, and changes no contents.
        unsafe { libc::madvise(start.cast(), len - len % HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
}

fn map_anywhere(len: usize, protection: i32, flags: i32) -> Option<Address> {
    // SAFETY: a new anonymous mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

/// Makes reserved addresses usable, as zeroes. Returns whether there was memory for them.
///
/// # Safety
///
/// The range is whole pages of a live reservation.
pub(crate) unsafe fn commit(address: Address, len: usize) -> bool {
    // The kernel would join small pages into a huge one, and so refill those that were given back.
    #[cfg(target_os = "linux")]
    if len < HUGE_PAGE {
        // SAFETY: the caller owns the range. This is only advice, so a failure does no harm.
        unsafe { libc::madvise(pointer(address).cast(), len, libc::MADV_NOHUGEPAGE) };
    }
    // SAFETY: the caller owns the range.
    unsafe { libc::mprotect(pointer(address).cast(), len, READ_WRITE) == 0 }
}

/// Drops the memory behind reserved addresses.
///
/// On Linux they stay accessible, as zeroes. Protecting them would split the mapping at each hole,
/// and a process that reaches `vm.max_map_count` mappings cannot even start a thread.
///
/// # Safety
///
/// The range is whole pages of a live reservation, and nothing refers to its contents.
pub(crate) unsafe fn decommit(address: Address, len: usize) -> Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: the caller owns the range, and is done with its contents.
    if unsafe { libc::madvise(pointer(address).cast(), len, libc::MADV_DONTNEED) } == 0 {
        return Ok(());
    }
    // Linux refuses that advice for locked memory, and other systems may keep the pages despite it.
    let flags = ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller owns the range, so replacing its mapping disturbs nothing else.
    let start = unsafe { libc::mmap(pointer(address).cast(), len, libc::PROT_NONE, flags, -1, 0) };
    check("mmap", start != libc::MAP_FAILED)
}

/// # Safety
///
/// The range is a whole mapping that was made here, and nothing refers to it.
pub(crate) unsafe fn release(address: Address, len: usize) -> Result<()> {
    // SAFETY: the caller owns the range and is done with it.
    check("munmap", unsafe { libc::munmap(pointer(address).cast(), len) } == 0)
}

/// Gives the blocks behind a range of a file back to the file system, where that can take them.
pub(crate) fn punch_hole(_file: &fs::File, _range: std::ops::Range<u64>) {
    #[cfg(target_os = "linux")]
    {
        let (mode, len) =
            (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, _range.end - _range.start);
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(_file);
        // SAFETY: the descriptor is open. A refusal only leaves the blocks with the file.
        unsafe { libc::fallocate(descriptor, mode, _range.start as i64, len as i64) };
    }
}

fn check(call: &'static str, succeeded: bool) -> Result<()> {
    if succeeded {
        return Ok(());
    }
    let cause = io::Error::last_os_error().to_string().into();
    Err(Error::Driver { call, cause })
}

/// Asks the processor to fetch a cache line, which need not exist.
#[inline(always)]
pub(crate) fn prefetch(_address: Address) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(_address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
    const V2: &str = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<usize> {
        let process = [("/proc/self/cgroup", groups), ("/proc/self/mountinfo", mounts)];
        cgroup_limit(|path| {
            let file = process.iter().chain(files).find(|(name, _)| Path::new(name) == path);
            file.map_or(String::new(), |(_, text)| format!("{text}\n"))
        })
    }

    #[test]
    fn the_tightest_group_may_be_anywhere_up_the_path() {
        for (groups, mount, top, file, unlimited) in [
            ("0::/slurm/job/step", V2, "/sys/fs/cgroup", "memory.max", "max"),
            ("0::/slurm/job/step", V2, "/sys/fs/cgroup", "memory.high", "max"),
            (
                "5:cpu:/other\n4:memory:/slurm/job/step\n0::/",
                V1,
                "/sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "9223372036854771712",
            ),
        ] {
            let paths = ["", "/slurm", "/slurm/job", "/slurm/job/step", "/other"];
            let paths = paths.map(|group| format!("{top}{group}/{file}"));
            for tightest in 0..4 {
                let mut values = [unlimited, "9000", unlimited, "8000", "1"];
                values[tightest] = "5000";
                let files: Vec<_> = paths.iter().map(String::as_str).zip(values).collect();
                assert_eq!(limit(groups, mount, &files), Some(5000), "{}", paths[tightest]);
            }
        }
    }

    #[test]
    fn a_mount_may_be_anywhere_and_show_part_of_the_hierarchy() {
        let mounts = r"not a mount
1 0 0:1 /a\134x2db /my\040groups rw - cgroup cgroup rw,cpu,memory
2 0 0:1 /other /theirs rw - cgroup cgroup rw,cpu,memory";
        let groups = r"4:cpu,memory:/a\x2db/job";
        let own = ("/my groups/job/memory.limit_in_bytes", "700");
        let unrelated = ("/theirs/memory.limit_in_bytes", "1");
        assert_eq!(limit(groups, mounts, &[own, unrelated]), Some(700));
        let hidden = ("/my groups/job/memory.stat", "rss 1\nhierarchical_memory_limit 600");
        assert_eq!(limit(groups, mounts, &[own, hidden]), Some(600));
    }

    #[test]
    fn missing_and_unreadable_files_set_no_limit() {
        assert_eq!(limit("0::/job", V2, &[("/sys/fs/cgroup/job/memory.max", "max")]), None);
        assert_eq!(limit("nonsense", "", &[]), None);
        assert_eq!(limit("", "", &[("/sys/fs/cgroup/memory.max", "300")]), Some(300));
    }
}
