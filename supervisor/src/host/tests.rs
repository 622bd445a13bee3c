//! Tests host readings against fixture cgroup trees.

use std::fs;

use tempfile::TempDir;

use super::*;

const MIB: u64 = 1 << 20;
const V2: [(&str, &str); 2] = [
    ("proc/self/cgroup", "0::/slice/unit\n"),
    ("proc/self/mountinfo", "30 1 0:26 / /cg rw - cgroup2 cgroup2 rw\n"),
];
/// A container's layout, whose mounts expose only a subtree of each hierarchy.
const V1: [(&str, &str); 2] = [
    ("proc/self/cgroup", "4:cpu,cpuacct:/docker/a1/unit\n3:memory:/docker/a1/unit\n"),
    (
        "proc/self/mountinfo",
        "31 1 0:27 /docker/a1 /cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
         32 1 0:28 /docker/a1 /memory rw - cgroup cgroup rw,memory\n",
    ),
];

fn write_files(root: &TempDir, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

/// Creates an 8-core `Host` that reads only `layout` and `files`.
fn create_host(layout: &[(&str, &str)], files: &[(&str, &str)]) -> (Host, TempDir) {
    let root = TempDir::new().unwrap();
    write_files(&root, &[layout, files].concat());
    (Host { system: None, ..Host::from_root(root.path(), (0..8).collect()) }, root)
}

fn read_fixture(layout: &[(&str, &str)], files: &[(&str, &str)]) -> HostReading {
    create_host(layout, files).0.read_resources(Moment(1_000_000))
}

#[test]
fn applies_lowest_quota_in_hierarchy() {
    let v2 = |leaf, parent| {
        read_fixture(&V2, &[("cg/slice/unit/cpu.max", leaf), ("cg/slice/cpu.max", parent)])
            .usable_cores
    };
    assert_eq!(v2("50000 100000\n", "200000 100000\n"), Some(0.5));
    assert_eq!(v2("max 100000\n", "200000 100000\n"), Some(2.0));
    assert_eq!(v2("max 100000\n", "6400000 100000\n"), Some(8.0));

    let v1 = |leaf, parent| {
        let quotas = [("cpu/unit/cpu.cfs_quota_us", leaf), ("cpu/cpu.cfs_quota_us", parent)];
        let periods =
            ["cpu/unit/cpu.cfs_period_us", "cpu/cpu.cfs_period_us"].map(|file| (file, "100000"));
        read_fixture(&V1, &[quotas, periods].concat()).usable_cores
    };
    assert_eq!(v1("50000\n", "200000\n"), Some(0.5));
    assert_eq!(v1("-1\n", "200000\n"), Some(2.0));
    assert_eq!(v1("-1\n", "-1\n"), Some(8.0));
}

#[test]
fn reads_cgroup_pressure_and_ignores_host_load() {
    let pressure = |percent| format!("some avg10={percent} avg60=0.00 avg300=0.00 total=9\n");
    let files = [
        ("proc/loadavg", "50.00 50.00 50.00 60/900 1\n"),
        ("proc/pressure/cpu", &*pressure("99.00")),
        ("cg/slice/unit/cpu.max", "200000 100000\n"),
        ("cg/slice/unit/cpu.stat", "usage_usec 1000000\n"),
        ("cg/slice/unit/cpu.pressure", &*pressure("0.10")),
    ];
    let (mut host, root) = create_host(&V2, &files);
    assert_eq!(
        host.read_resources(Moment(1_000_000)).idle_cores,
        None,
        "a rate needs two readings"
    );
    write_files(&root, &[("cg/slice/unit/cpu.stat", "usage_usec 1500000\n")]);
    let reading = host.read_resources(Moment(2_000_000));
    assert_eq!((reading.idle_cores, reading.cpu_pressure), (Some(1.5), false));

    write_files(&root, &[("cg/slice/unit/cpu.pressure", &*pressure("75.00"))]);
    assert!(host.read_resources(Moment(3_000_000)).cpu_pressure);
}

#[test]
fn counts_page_cache_as_free_but_not_shared_memory() {
    let [limit, used, cache, shared] = [512, 510, 200, 60].map(|mib| (mib * MIB).to_string());
    let stat = |total| {
        let half = 100 * MIB;
        let other = if total == "total_" { "total_active_file" } else { "slab_reclaimable" };
        format!(
            "{total}shmem {shared}\n{total}active_file {half}\n{other} {half}\n{total}inactive_file {cache}\n"
        )
    };
    let v2 = [
        ("cg/slice/unit/memory.max", "max\n"),
        ("cg/slice/unit/memory.current", "1\n"),
        ("cg/slice/memory.max", "9999999999\n"),
        ("cg/slice/memory.high", &*limit),
        ("cg/slice/memory.current", &*used),
        ("cg/slice/memory.stat", &*stat("")),
    ];
    let v1 = [
        ("memory/unit/memory.limit_in_bytes", "9223372036854771712\n"),
        ("memory/unit/memory.usage_in_bytes", "1\n"),
        ("memory/memory.limit_in_bytes", &*limit),
        ("memory/memory.usage_in_bytes", &*used),
        ("memory/memory.stat", &*stat("total_")),
    ];
    let hierarchical = format!("{}hierarchical_memory_limit {limit}\n", stat("total_"));
    let hidden = [
        ("memory/unit/memory.usage_in_bytes", &*used),
        ("memory/unit/memory.stat", &*hierarchical),
    ];
    for reading in [read_fixture(&V2, &v2), read_fixture(&V1, &v1), read_fixture(&V1, &hidden)] {
        assert_eq!((reading.total_memory, reading.free_memory), (Some(512 * MIB), Some(402 * MIB)));
        assert!(!reading.memory_pressure);
    }
}

#[test]
fn returns_none_for_unavailable_readings() {
    assert_eq!(
        read_fixture(&[], &[]),
        HostReading { usable_cores: Some(8.0), ..HostReading::default() }
    );
}
