//! The real S3 clients, a real S3 server and a real clamd.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::Command;

use outgate_trace::sha256_hex;

use super::release::{bucket_at, write_keys};
use super::*;

const TOOLS: &str = "/opt/outgate-test-tools/s3/bin";

/// Returns the digests of `small`, and of `large`, which every client sends in parts.
fn write_samples(world: &World) -> [String; 2] {
    assert!(fs::exists(TOOLS).unwrap(), "there is no {TOOLS}; run tests/install-clients");
    world.write("upload.sh", include_str!("programs/upload.sh"));
    world.write("upload.py", include_str!("programs/upload.py"));
    [("small", 100), ("large", 5_000_000)].map(|(name, words)| {
        let bytes: Vec<u8> =
            (0..words).flat_map(|word: u32| word.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
        world.write(name, &bytes);
        sha256_hex(&bytes)
    })
}

fn with_tools(world: &World) -> User<'_> {
    let mut user = User::ordinary(world);
    user.path = format!("/usr/bin:/bin:{TOOLS}");
    user
}

#[track_caller]
fn assert_all_arrived(world: &World, [small, large]: &[String; 2]) {
    let rows = artifacts(world);
    for row in &rows {
        assert_eq!(
            row["sha256"],
            **if row["name"].as_str().unwrap().contains("small") { small } else { large },
            "{row}"
        );
    }
    let names = columns(world, "kind name");
    assert!(rows.len() == 16 && names.contains(&"downloads https/rclone large+é".to_owned()), "{names:?}");
    let events = world.events(UPLOAD);
    assert_eq!(events.iter().filter(|event| event["detail"]["parts"].as_u64() > Some(1)).count(), 8);
    assert_eq!(events.iter().find(|event| event["outcome"] != "allow"), None);
}

#[test]
#[ignore = "needs user namespaces, curl, the AWS CLI, boto3 and rclone"]
fn every_client_uploads_inside_run_over_http_and_tls() {
    let world = World::new();
    world.set_policy("[upload]");
    let digests = write_samples(&world);
    with_tools(&world).run("sh -e upload.sh http; sh -e upload.sh https").exits(0).says("16 clean");
    assert_all_arrived(&world, &digests);
    assert_eq!(world.outgate("trace why box --json").out, "", "no client asked for any other host");
}

#[test]
#[ignore = "needs curl, the AWS CLI, boto3 and rclone"]
fn every_client_uploads_with_the_settings_from_env() {
    let world = World::new();
    let digests = write_samples(&world);
    let listen = "[listen]\ndns = '127.5.0.1:15353'\nfetch = '127.5.0.1:13128'\npackages = '127.5.0.1:13141'\nupload = '127.5.0.1:13900'\n";
    let up = world.up(&format!("[upload]\n{listen}"));
    let settings = world.outgate("env").exits(0).out;
    let script = format!("{settings}\nsh -e upload.sh http; sh -e upload.sh https");
    let mut shell = Command::new("sh");
    shell
        .env_clear()
        .env("PATH", format!("/usr/bin:/bin:{TOOLS}"))
        .env("HOME", world.root())
        .env("LANG", "C.UTF-8");
    Ran::from(shell.args(["-ec", &script]).current_dir(world.path("")).output().unwrap()).exits(0);
    assert_all_arrived(&world, &digests);
    assert_eq!(world.events(FETCH).len(), 0);
    drop(up);
}

#[test]
#[ignore = "needs user namespaces, the AWS CLI, boto3 and rclone"]
fn clients_sync_use_every_checksum_and_print_refusals() {
    let world = World::new();
    world.set_policy("[upload]\nmax_file = '21MB'");
    write_samples(&world);
    let script = r#"
        mkdir tree; cp small tree/; : > tree/empty
        aws s3 sync tree s3://diffs/; [ -z "$(aws s3 sync tree s3://diffs/)" ]
        rclone copy tree outgate:downloads; touch -d 2020-01-01 tree/small; rclone copy tree outgate:downloads
        rclone check tree outgate:downloads; rclone lsl outgate:downloads | grep 2020-01-01
        aws s3 ls | grep -c . | grep -x 3
        for sum in CRC32 CRC32C SHA1 SHA256 SHA512 XXHASH64 XXHASH3 XXHASH128; do
            aws s3api put-object --bucket artifacts --key $sum --body small --checksum-algorithm $sum | grep Checksum$sum
        done
        aws s3 cp --only-show-errors --checksum-algorithm SHA256 - s3://artifacts/piped < large
        python3.12 -c "import boto3, botocore.config as c
boto3.client('s3', endpoint_url='https://upload.outgate.internal', config=c.Config(s3={'addressing_style': 'virtual'})).upload_file('small', 'diffs', 'by-host')"
        cat large large > double
        for refused in 'aws s3 cp double s3://diffs/' 'rclone copy --retries 1 double outgate:diffs'; do
            $refused 2>&1 | grep 'raise upload.max_file'
        done
        aws s3 cp s3://diffs/small back 2>&1 | grep write-only; [ ! -s back ]
        aws s3 cp small s3://elsewhere/ 2>&1 | grep 'use one of artifacts, diffs, downloads'"#;
    with_tools(&world).run(script).exits(0);
    assert_eq!(artifacts(&world).len(), 14, "{:?}", columns(&world, "kind name"));
}

#[test]
#[ignore = "needs user namespaces, curl, the AWS CLI, boto3 and rclone"]
fn what_clients_do_to_keep_house_leaves_no_artifact_and_no_refusal() {
    let world = World::new();
    world.set_policy("[upload]");
    let script = r#"
        mkdir -p tree/empty tree/full; echo hello > tree/full/file
        export RCLONE_S3_DIRECTORY_MARKERS=true
        rclone sync --create-empty-src-dirs tree outgate:diffs; rclone lsf outgate:diffs | grep -x empty/
        rmdir tree/empty; rclone sync --create-empty-src-dirs tree outgate:diffs; [ "$(rclone lsf outgate:diffs)" = full/ ]
        aws s3api put-object --bucket diffs --key made/; aws s3 rm --recursive s3://diffs/made/; aws s3 rm s3://diffs/never
        aws s3api get-bucket-versioning --bucket diffs; aws s3api get-object-acl --bucket diffs --key full/file | grep FULL_CONTROL
        aws s3api list-object-versions --bucket diffs | grep full/file
        form=$(python3.12 -c "import boto3
made = boto3.client('s3').generate_presigned_post('diffs', 'posted')
print(*(f'--form-string {name}={value}' for name, value in made['fields'].items()), made['url'])")
        [ "$(curl -s -w '%{http_code}' $form -F file=@tree/full/file)" = 204 ]"#;
    with_tools(&world).run(&format!("set -e; {script}")).exits(0);
    assert_eq!(columns(&world, "name"), ["full/file", "posted"]);
    assert_eq!(world.events(UPLOAD).iter().find(|event| event["outcome"] != "allow"), None);
}

#[test]
#[ignore = "needs SeaweedFS and the AWS CLI"]
fn a_release_reaches_a_real_s3_server() {
    let world = World::new();
    let [small, large] = write_samples(&world);
    write_keys(&world);
    let (_weed, address) = start_s3_server(&world);
    let endpoint = format!("http://{address}");
    let aws = |words: &str| {
        let mut command = Command::new(format!("{TOOLS}/aws"));
        let keys = [
            ("AWS_ACCESS_KEY_ID", "release-key-id"),
            ("AWS_SECRET_ACCESS_KEY", "release-key-secret"),
            ("AWS_REGION", "us-east-1"),
        ];
        command
            .env_clear()
            .envs(keys)
            .args(["--endpoint-url", &endpoint])
            .args(words.split(' '))
            .output()
            .unwrap()
    };
    eventually("the bucket", || aws("s3 mb s3://kept").status.success().then_some(()));

    let up = world.up(&format!("[upload]\nauto_release = {{ diffs = 'archive' }}\n{}", bucket_at(&endpoint)));
    up.put("/diffs/small", &fs::read(world.path("small")).unwrap());
    up.put("/a%20%C3%A9+large", &fs::read(world.path("large")).unwrap());
    let by_policy = world.event("control", "released")["detail"]["location"].as_str().unwrap().to_owned();
    up.stop();
    let by_hand = world.outgate("artifacts release box --kind artifacts --destination archive").exits(0).out;
    assert_eq!(by_hand, format!("s3://kept/runs/box/artifacts/{large}/a_é+large\n"));
    assert_eq!(
        [&by_policy, by_hand.trim()].map(|object| sha256_hex(&aws(&format!("s3 cp {object} -")).stdout)),
        [small, large]
    );

    world.write("secret.key", "a-wrong-secret");
    world.outgate("artifacts release box small --destination archive").exits(1).says("SignatureDoesNotMatch");
}

#[test]
#[ignore = "needs clamd"]
fn a_real_clamd_flags_a_file_by_a_signature_made_for_the_test() {
    let world = World::new();
    let marker = "outgate test marker, and no malware";
    world.write("clam/test.ndb", format!("Outgate.Test:0:*:{}\n", hex::encode(marker)));
    let folder = world.path("clam").display().to_string();
    world.write(
        "clam/clamd.conf",
        format!(
            "Foreground yes\nDatabaseDirectory {folder}\nLocalSocket {folder}/socket\nStreamMaxLength 1M\n"
        ),
    );
    let mut clamd = Command::new("/usr/sbin/clamd");
    clamd.args(["--config-file", "clamd.conf"]).current_dir(&folder);
    let _clamd = Process::start(clamd);
    eventually("clamd", || UnixStream::connect(world.path("clam/socket")).ok());

    let up = world.up("[upload]\n[scan]\nclamd = 'clam/socket'");
    up.put("/fine", b"fine");
    up.put("/flagged.txt", &zip_of(&[("inner", &marker.repeat(9))]));
    up.put("/too-large", &vec![b' '; 9 << 20]);
    assert_eq!(columns(&world, "verdict"), ["clean", "findings", "uninspected"]);
    world.outgate("artifacts show box").says("clamd: Outgate.Test").says("raise StreamMaxLength");
    world.set_policy("[upload]");
    world.outgate("artifacts rescan box").exits(1).says("was uninspected, and is now clean");
    assert_eq!(columns(&world, "verdict")[1], "findings", "a policy without clamd takes nothing back");
}

#[test]
#[ignore = "needs 5 GiB of disk"]
fn two_gibibytes_take_under_64_mib_of_the_brokers_memory() {
    const PART: usize = 8 << 20;
    let world = World::new();
    let up = world.up("[upload]\nmax_file = '2GiB'\nmax_total = '5GiB'");
    let block = vec![0; PART];
    let mut connection = up.open("upload");
    connection.socket.set_read_timeout(None).unwrap();
    connection
        .send(format!("PUT /whole HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", 256 * PART))
        .unwrap();
    for _ in 0..256 {
        connection.send(&block).unwrap();
    }
    let whole = connection.read_response().unwrap().text();
    world.outgate("artifacts purge box").exits(0).says("2 GiB");

    let upload = Multipart::begin(&up, "/artifacts/parts");
    let send_share =
        |first: u32| Vec::from_iter((first..first + 32).map(|number| upload.part(&up, number, &block)));
    let parts: Vec<_> = std::thread::scope(|scope| {
        let senders = Vec::from_iter((0..8).map(|sender| scope.spawn(move || send_share(1 + 32 * sender))));
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    let done = upload.complete(&up, "", &Vec::from_iter(parts.iter().map(String::as_str)));
    assert!(done.text().contains("-256"), "{}", done.text());
    assert!(whole.contains(&world.stored("artifacts/files")[0]));

    let status = fs::read_to_string(format!("/proc/{}/status", up.pid(UPLOAD))).unwrap();
    let kibibytes = |field: &str| -> u64 {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse().unwrap()
    };
    let peak = kibibytes("VmHWM:");
    let code = kibibytes("RssFile:");
    println!("the broker's peak resident memory: {peak} KiB, of which {code} KiB is the program itself");
    // An unoptimised program is several times larger.
    assert!(if cfg!(debug_assertions) { peak - code < 40 << 10 } else { peak < 64 << 10 });
}
