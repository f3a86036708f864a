//! The memory that Linux control groups still allow this process.

use std::fs;
use std::path::Path;

/// The names that one version of the interface uses.
struct Names {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The page cache counts as used, but gives way.
    reclaimable: [&'static str; 2],
}

const V2: Names = Names {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};
const V1: Names = Names {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};

/// The least that our group or any above it has left. `root` is `/` outside tests.
pub fn headroom_bytes(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let tightest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let names = match controllers {
            "" => &V2,
            _ if controllers.split(',').any(|name| name == "memory") => &V1,
            _ => return None,
        };
        // In a container the path is the host's, and only the top of it exists.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| headroom_of(&root.join(names.mount).join(group), names)).min()
    };
    memberships.lines().filter_map(tightest).min()
}

fn headroom_of(group: &Path, names: &Names) -> Option<u64> {
    let number = |name: &str| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let limit = names.limits.iter().filter_map(|name| number(name)).min()?;
    let statistics = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
    let fields = statistics.lines().filter_map(|line| line.split_once(' '));
    let reclaimable: u64 = fields
        .filter(|(name, _)| names.reclaimable.contains(name))
        .filter_map(|(_, bytes)| bytes.parse::<u64>().ok())
        .sum();
    Some(limit.saturating_sub(number(names.usage).unwrap_or(0).saturating_sub(reclaimable)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headroom(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        headroom_bytes(root.path())
    }

    #[test]
    fn a_parent_can_be_tighter_than_our_own_group() {
        let files = [
            ("proc/self/cgroup", "0::/user/job\n"),
            ("sys/fs/cgroup/user/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/user/job/memory.current", "100\n"),
            ("sys/fs/cgroup/user/memory.max", "max\n"),
            ("sys/fs/cgroup/user/memory.high", "8000\n"),
            ("sys/fs/cgroup/user/memory.current", "5000\n"),
            ("sys/fs/cgroup/user/memory.stat", "anon 3000\nactive_file 500\ninactive_file 1500\n"),
        ];
        assert_eq!(headroom(&files), Some(5000));
        assert_eq!(headroom(&files[..4]), Some(8900));
        assert_eq!(headroom(&files[..1]), None);
    }

    #[test]
    fn a_version_1_container_sees_its_limit_at_the_top() {
        let files = [
            ("proc/self/cgroup", "3:cpu:/other\n2:blkio,memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ];
        assert_eq!(headroom(&files), Some(450));
    }
}
