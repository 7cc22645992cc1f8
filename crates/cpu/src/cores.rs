//! How many threads to compute on, and how they stay off efficiency cores.
//!
//! A step has hundreds of short jobs, and each ends when its last item does. A core with a third of the
//! others' speed delays them by more than it adds.

use std::num::NonZero;

/// One for each fast core that the affinity mask allows, within any container's quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    system::fast_cores().and_then(NonZero::new).map_or(allowed, |fast| allowed.min(fast.get()))
}

pub use system::prefer_fast_cores;

#[cfg(target_vendor = "apple")]
mod system {
    use std::ffi::{CString, c_char, c_int, c_uint, c_void};

    unsafe extern "C" {
        fn sysctlbyname(
            name: *const c_char,
            old: *mut c_void,
            old_len: *mut usize,
            new: *mut c_void,
            new_len: usize,
        ) -> c_int;
        safe fn pthread_set_qos_class_self_np(class: c_uint, relative_priority: c_int) -> c_int;
    }

    const QOS_CLASS_USER_INITIATED: c_uint = 0x19;

    /// A value's bytes, with zeros after them.
    fn sysctl(name: String) -> Option<[u8; 64]> {
        let name = CString::new(name).ok()?;
        let mut value = [0u8; 64];
        let mut len = value.len();
        // SAFETY: the name ends with a zero, `len` is the buffer's, and nothing is set.
        let status = unsafe {
            sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0)
        };
        (status == 0).then_some(value)
    }

    /// A chip may have two kinds of fast core, so the levels are told apart by name.
    pub fn fast_cores() -> Option<usize> {
        let of = |level: usize, key: &str| sysctl(format!("hw.perflevel{level}.{key}"));
        let mut fast = 0;
        for level in 0.. {
            let Some(name) = of(level, "name") else { break };
            let Some(count) = of(level, "logicalcpu") else { break };
            if !name.starts_with(b"Efficiency") {
                fast += u32::from_ne_bytes(*count.first_chunk()?) as usize;
            }
        }
        Some(fast)
    }

    /// macOS has no affinity. It gives the fast cores to threads whose work a user waits for.
    pub fn prefer_fast_cores() {
        pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
    }
}

#[cfg(not(target_vendor = "apple"))]
mod system {
    use std::fs::read_to_string;

    /// Arm's little cores have about half of the largest capacity at most. Intel's efficiency cores have
    /// more, and are as fast as each of a large core's two threads.
    const FAST_PERCENT: u64 = 60;

    /// Linux states each core's capacity where they differ.
    pub fn fast_cores() -> Option<usize> {
        count_fast(&read_to_string("/proc/self/status").ok()?, |core| {
            read_to_string(format!("/sys/devices/system/cpu/cpu{core}/cpu_capacity"))
                .ok()?
                .trim()
                .parse()
                .ok()
        })
    }

    fn count_fast(status: &str, capacity: impl Fn(usize) -> Option<u64>) -> Option<usize> {
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        let mut capacities = Vec::new();
        for range in allowed.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            capacities.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(&capacity));
        }
        let largest = *capacities.iter().max()?;
        Some(capacities.iter().filter(|&&capacity| 100 * capacity >= FAST_PERCENT * largest).count())
    }

    /// The scheduler moves busy threads there by itself.
    pub fn prefer_fast_cores() {}

    #[cfg(test)]
    mod tests {
        use super::count_fast;

        #[test]
        fn slow_cores_count_only_when_no_others_are_allowed() {
            let capacities = [414, 414, 414, 414, 870, 870, 1024, 1024];
            let cases = [
                ("0-7", Some(4)),
                ("0-3", Some(4)),
                ("1,3-4,7", Some(2)),
                ("6-63", Some(2)),
                ("8", None),
                ("", None),
            ];
            for (allowed, want) in cases {
                let status = format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}\nMems_allowed:\t1\n");
                assert_eq!(count_fast(&status, |core| capacities.get(core).copied()), want, "{allowed}");
            }
        }
    }
}
