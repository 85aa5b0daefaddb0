//! The limits on processes, memory and the in-memory folders.

use super::*;

fn limits_in_force(developer: &Developer<'_>) -> Value {
    developer.events().into_iter().find(|event| event["event"] == "sandbox.start").unwrap()["detail"]["limits"].take()
}

#[test]
#[ignore = "needs root, namespaces and control groups"]
fn an_ordinary_user_and_root_are_both_held_to_their_processes_and_told_of_it() {
    for is_root in [false, true] {
        let world = World::new();
        let developer =
            Developer::of(&world, if is_root { User::root(&world) } else { User::ordinary(&world) });
        let fork = |count: u32| {
            developer.run_with(
                "outgate run --max-processes 20",
                &format!("for n in $(seq {count}); do sleep 30 & done"),
            )
        };
        assert!(!fork(15).exits(0).err.contains("limit"));
        fork(25).exits(2).says("it reached the limit of 20 processes");
        assert_eq!(developer.receipt()["limits_reached"], json!(["processes"]));
        assert_eq!(limits_in_force(&developer)["max_processes"], 20);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn the_in_memory_folders_share_one_size_which_is_a_quarter_of_the_ram_by_default() {
    let world = World::new();
    let developer = Developer::new(&world);
    let script = "for folder in /tmp /var/tmp /dev/shm /run; do head -c 9000000 /dev/zero > $folder/file && echo $folder; done";
    let ran = developer.run_with("outgate run --max-memory 96MiB", script).exits(1).says("which hold 32 MiB");
    assert_eq!(ran.out, "/tmp\n/var/tmp\n/dev/shm\n");
    assert_eq!(developer.receipt()["limits_reached"], json!(["folders"]));

    let size: u64 = developer.run("df -B1 --output=size /tmp | tail -1").exits(0).out.trim().parse().unwrap();
    let ram = rustix::system::sysinfo().totalram;
    assert!((ram / 4 - (2 << 20)..=ram / 4).contains(&size), "{size} of {ram}");
    let limits = limits_in_force(&developer);
    assert_eq!(json!([limits["max_folder_bytes"], limits["max_processes"]]), json!([size, 8192]));
}

#[test]
#[ignore = "needs root, namespaces, control groups and python3"]
fn memory_is_limited_where_there_is_a_control_group_and_its_absence_is_said() {
    let take = |mib: u32| format!("python3 -c 'print(len(b\"x\" * ({mib} << 20)) >> 20)'");
    let world = World::new();
    let root = Developer::of(&world, User::root(&world));
    assert_eq!(root.run_with("outgate run --max-memory 200MiB", &take(100)).exits(0).out, "100\n");
    root.run_with("outgate run --max-memory 200MiB", &take(400))
        .exits(137)
        .says("killed at the memory limit of 200 MiB");
    assert_eq!(
        json!([root.receipt()["limits_reached"], limits_in_force(&root)["max_memory"]]),
        json!([["memory"], 200 << 20])
    );

    let world = World::new();
    let ordinary = Developer::new(&world);
    ordinary.run_with("outgate run --max-memory 200MiB", "true").exits(0).says("can make no control group");
    assert_eq!(limits_in_force(&ordinary)["max_memory"], Value::Null);
}
