//! The fields of an event's `detail`, each with its key in the JSON and its type.
//!
//! [`EventKind`](super::EventKind) lists which of them each event has.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::detail::{Data, Field, Flag, Number, Text};

type List = Data<Vec<String>>;

/// A secret that was found in a request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FoundSecret {
    pub kind: String,
    pub fingerprint: Option<String>,
    /// The part of the request, such as `url` or `header x-debug`.
    pub place: String,
    pub encoding: Option<String>,
    pub action: SecretAction,
}

/// What the fetch broker did about a secret in a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretAction {
    Refused,
    /// It was sent, since it is how the client logs in to that host.
    Login,
    /// It was sent.
    Recorded,
}

/// A package that a lockfile takes from a git repository.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GitDependency {
    /// Its package URL.
    pub package: String,
    /// The repository's https URL, without `.git`.
    pub repository: String,
    pub commit: String,
}

/// The source that a package's attestation names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BuiltFrom {
    pub repository: Option<String>,
    pub commit: Option<String>,
}

// Any refusal or failure.

/// Whose fault it was: `policy`, `budget`, `sandbox`, `upstream` or `broker`.
pub const FAULT: Field<Text> = Field::new("fault");
/// What went wrong.
pub const MESSAGE: Field<Text> = Field::new("message");
/// What would put it right.
pub const FIX: Field<Text> = Field::new("fix");

// Any request.

/// The process that made the request, or the broker's.
pub const PID: Field<Number> = Field::new("pid");
/// The program of the process that made the request.
pub const EXECUTABLE: Field<Text> = Field::new("executable");
/// The address of a client that belongs to no sandbox, or that floods.
pub const CLIENT: Field<Text> = Field::new("client");
/// How many unknown clients' refusals before this one were not recorded.
pub const SKIPPED: Field<Number> = Field::new("skipped");
/// The name of the budget that is charged.
pub const BUDGET: Field<Text> = Field::new("budget");
/// The budget's new ceiling. After a crash, that much counts as spent.
pub const LEASED: Field<Number> = Field::new("leased");
/// The ID of the approval that it needs or is about.
pub const GRANT: Field<Text> = Field::new("grant");
/// What a person is asked to approve.
pub const HELD: Field<Text> = Field::new("held");
/// An upload's kind. In a held request, the kind of approval.
pub const KIND: Field<Text> = Field::new("kind");
/// How long it took.
pub const DURATION_MS: Field<Number> = Field::new("duration_ms");

// DNS.

/// `udp` or `tcp`.
pub const TRANSPORT: Field<Text> = Field::new("transport");
/// The type of record that was asked for.
pub const RECORD_TYPE: Field<Text> = Field::new("type");
/// The escaped start of a packet that is no valid question.
pub const PACKET: Field<Text> = Field::new("packet");
/// The addresses that were answered, or by which a sandbox is known.
pub const ADDRESSES: Field<List> = Field::new("addresses");
/// The aliases on the way to the addresses.
pub const CNAMES: Field<List> = Field::new("cnames");
/// The addresses that the address guard removed from an answer.
pub const DROPPED: Field<List> = Field::new("dropped");
/// A name that counts against `dns.max_names`.
pub const WILDCARD_NAME: Field<Text> = Field::new("wildcard_name");

// Fetch.

/// How the client reached the proxy: `proxy`, `connect`, `socks`, `steered`, `tunnel`, `forward` or `publish`.
pub const ENTRANCE: Field<Text> = Field::new("entrance");
/// The HTTP method.
pub const METHOD: Field<Text> = Field::new("method");
/// The length of the query, which is not recorded.
pub const QUERY_BYTES: Field<Number> = Field::new("query_bytes");
/// Whether the client spoke HTTP/2.
pub const HTTP2: Field<Flag> = Field::new("http2");
/// Whether the request asks for a WebSocket.
pub const WEBSOCKET: Field<Flag> = Field::new("websocket");
/// The transport protocol, where it is not HTTP.
pub const PROTOCOL: Field<Text> = Field::new("protocol");
/// The name of the credential that is added.
pub const CREDENTIAL: Field<Text> = Field::new("credential");
/// Whether an allowed origin's redirect led here.
pub const REDIRECTED: Field<Flag> = Field::new("redirected");
/// The last host and port to which a registry redirected a download, if the policy doesn't name that host.
pub const REDIRECTED_TO: Field<Text> = Field::new("redirected_to");
/// Whether it goes through the parent proxy.
pub const THROUGH_PARENT: Field<Flag> = Field::new("through_parent");
/// The secrets that were found in it.
pub const SECRETS: Field<Data<Vec<FoundSecret>>> = Field::new("secrets");
/// The compression that kept its body from being searched for secrets.
pub const NOT_SEARCHED: Field<Text> = Field::new("not_searched");
/// The headers that were left out because they held a placeholder.
pub const DROPPED_HEADERS: Field<List> = Field::new("dropped_headers");
/// Whether it carries a ticket that the origin gave this sandbox, in place of the credential.
pub const TICKET: Field<Flag> = Field::new("ticket");
/// The provider whose API the rule meters.
pub const METER: Field<Text> = Field::new("meter");
/// The name under which the rule's requests and tokens are counted.
pub const ACCOUNT: Field<Text> = Field::new("account");
/// The model that a call names.
pub const MODEL: Field<Text> = Field::new("model");
/// What was removed from a call because the provider's servers would have run it.
pub const STRIPPED: Field<List> = Field::new("stripped");
/// The most tokens that a call can use. They count as spent until its `fetch.usage`.
pub const RESERVED: Field<Number> = Field::new("reserved");
/// The tokens that a call counts for in the end.
pub const CHARGED: Field<Number> = Field::new("charged");
/// The tokens that the provider reported for a call.
pub const TOKENS: Field<Data<super::usage::Tokens>> = Field::new("tokens");
/// Whether a call's usage could not be read whole, so that it was charged its worst case.
pub const WORST_CASE: Field<Flag> = Field::new("worst_case");
/// An MCP method, `mutation`, or `response.create`.
pub const CALL: Field<Text> = Field::new("call");
/// The MCP tool that is called.
pub const TOOL: Field<Text> = Field::new("tool");
/// The GraphQL mutation that is called.
pub const MUTATION: Field<Text> = Field::new("mutation");
/// The size of a tool's arguments, as JSON.
pub const ARGUMENTS_BYTES: Field<Number> = Field::new("arguments_bytes");
/// git's service.
pub const SERVICE: Field<Text> = Field::new("service");
/// How many refs a push changes.
pub const UPDATES: Field<Number> = Field::new("updates");
/// The first refs that a push updates.
pub const REFS: Field<List> = Field::new("refs");
/// The first refs that a push deletes.
pub const DELETES: Field<List> = Field::new("deletes");
/// The address that was dialled.
pub const ADDRESS: Field<Text> = Field::new("address");
/// The origin's HTTP status.
pub const STATUS: Field<Number> = Field::new("status");
/// How many times a credential was masked in the response.
pub const SCRUBBED: Field<Number> = Field::new("scrubbed");
/// Where a redirect points, or where an artifact was released to.
pub const LOCATION: Field<Text> = Field::new("location");
/// Whether the client may follow the redirect.
pub const MAY_FOLLOW: Field<Flag> = Field::new("may_follow");
/// Whether further attempts of this kind go unrecorded.
pub const LAST_RECORDED: Field<Flag> = Field::new("last_recorded");

// Packages.

/// An unpinned name that counts against `packages.max_names`, after its registry's.
pub const NAME: Field<Text> = Field::new("name");
/// The registry's URL.
pub const SOURCE: Field<Text> = Field::new("source");
/// The hashes by which the file's ecosystem pins it.
pub const HASHES: Field<List> = Field::new("hashes");
/// A file's path in an apt archive.
pub const PATH: Field<Text> = Field::new("path");
/// The version of a file in an apt archive.
pub const VERSION: Field<Text> = Field::new("version");
/// Where a file came from, `store` or `registry`; or the profile or policy that is replaced.
pub const FROM: Field<Text> = Field::new("from");
/// The `Content-Range` that was served.
pub const RANGE: Field<Text> = Field::new("range");
/// What in the package runs when it is installed or built.
pub const SCRIPTS: Field<List> = Field::new("scripts");
/// What the package's attestation says it was built from.
pub const PROVENANCE: Field<Data<BuiltFrom>> = Field::new("provenance");
/// The versions that a listing showed beyond the pins.
pub const VERSIONS: Field<List> = Field::new("versions");
/// The reason for which a listing left out versions.
pub const HIDDEN: Field<Text> = Field::new("hidden");
/// The latest few of the versions that such a listing showed.
pub const OFFERED: Field<List> = Field::new("offered");
/// Files of a package that its registry doesn't have.
pub const ABSENT: Field<List> = Field::new("absent");
/// npm's `dist-tags` as a listing showed them.
pub const TAGS: Field<Data<BTreeMap<String, String>>> = Field::new("tags");

// Uploads and artifacts.

/// The size in bytes of a file or a packet.
pub const SIZE: Field<Number> = Field::new("size");
/// A file's SHA-256.
pub const SHA256: Field<Text> = Field::new("sha256");
/// The ETag that an S3 client was given.
pub const ETAG: Field<Text> = Field::new("etag");
/// The checksum that an S3 client chose.
pub const CHECKSUM: Field<Data<Value>> = Field::new("checksum");
/// A part's checksums.
pub const CHECKSUMS: Field<Data<Value>> = Field::new("checksums");
/// The headers that are kept with an upload.
pub const METADATA: Field<Data<BTreeMap<String, String>>> = Field::new("metadata");
/// The ID of a multipart upload.
pub const UPLOAD: Field<Text> = Field::new("upload");
/// A part's number.
pub const PART: Field<Number> = Field::new("part");
/// How many parts were joined.
pub const PARTS: Field<Number> = Field::new("parts");
/// The name of a part's file in the quarantine.
pub const FILE: Field<Text> = Field::new("file");
/// The S3 operation.
pub const OPERATION: Field<Text> = Field::new("operation");
/// The type that a scan found.
pub const FILE_TYPE: Field<Text> = Field::new("file_type");
/// How many findings a scan made.
pub const FINDINGS: Field<Number> = Field::new("findings");
/// The rules that made them.
pub const RULES: Field<List> = Field::new("rules");
/// How many parts of the file a scan could not read.
pub const GAPS: Field<Number> = Field::new("gaps");
/// Whether clamd scanned it too.
pub const CLAMD: Field<Flag> = Field::new("clamd");
/// The name of the release's destination.
pub const DESTINATION: Field<Text> = Field::new("destination");

// A sandbox's opening.

/// The version of the evidence. From 2 on, every decision about the sandbox is signed.
pub const EVIDENCE: Field<Number> = Field::new("evidence");
/// The sandbox's labels.
pub const LABELS: Field<Data<BTreeMap<String, String>>> = Field::new("labels");
/// When the sandbox or the grant ends.
pub const EXPIRES: Field<Text> = Field::new("expires");
/// Whether packages come from the store alone.
pub const OFFLINE: Field<Flag> = Field::new("offline");
/// The ID of the appliance's own trace.
pub const APPLIANCE: Field<Text> = Field::new("appliance");
/// The policy's path.
pub const POLICY_FILE: Field<Data<PathBuf>> = Field::new("policy_file");
/// The digest of the policy file's bytes.
pub const POLICY_SHA256: Field<Text> = Field::new("policy_sha256");
/// The digest of each lockfile.
pub const LOCKFILES: Field<Data<BTreeMap<PathBuf, String>>> = Field::new("lockfiles");
/// The packages that the lockfiles take from git.
pub const GIT_DEPENDENCIES: Field<Data<Vec<GitDependency>>> = Field::new("git_dependencies");
/// How many pins there are.
pub const PINS: Field<Number> = Field::new("pins");
/// The command of `run`, and its arguments.
pub const COMMAND: Field<List> = Field::new("command");
/// The command's working folder.
pub const FOLDER: Field<Data<PathBuf>> = Field::new("folder");
/// The further paths that the command can read.
pub const READABLE: Field<Data<Vec<PathBuf>>> = Field::new("readable");
/// The paths that the command can write.
pub const WRITABLE: Field<Data<Vec<PathBuf>>> = Field::new("writable");
/// Whether the home folder is the `project`'s or `fresh`.
pub const HOME: Field<Data<Value>> = Field::new("home");
/// The sandbox's ports that are open on the host.
pub const PUBLISHED: Field<Data<BTreeSet<u16>>> = Field::new("published");
/// The host's ports that the sandbox can reach.
pub const FORWARDED: Field<Data<BTreeSet<u16>>> = Field::new("forwarded");
/// The command's time limit.
pub const TTL_MS: Field<Number> = Field::new("ttl_ms");
/// The process, namespace or container that was given the network.
pub const ATTACHED: Field<Text> = Field::new("attached");
/// The image as it was named.
pub const IMAGE: Field<Text> = Field::new("image");
/// The image's digest.
pub const IMAGE_ID: Field<Text> = Field::new("image_id");
/// What the kernel enforces around the command.
pub const FENCE: Field<Data<Value>> = Field::new("fence");
/// The limits on memory and processes that are in force.
pub const LIMITS: Field<Data<Value>> = Field::new("limits");

// A sandbox's end.

/// The command's exit code.
pub const EXIT_CODE: Field<Number> = Field::new("exit_code");
/// Whether its lifetime ended it.
pub const TIMED_OUT: Field<Flag> = Field::new("timed_out");
/// The file or the way out that ended it, since the fence no longer held.
pub const EXPOSED: Field<Text> = Field::new("exposed");
/// How its lease ended: `lapsed`, `released` or `address-claimed`.
pub const LEASE: Field<Text> = Field::new("lease");
/// `died`, if the launcher went without closing the sandbox.
pub const LAUNCHER: Field<Text> = Field::new("launcher");
/// The limits that the command reached.
pub const LIMITS_REACHED: Field<List> = Field::new("limits_reached");
/// A program that tried to start a sandbox of its own.
pub const NESTED_SANDBOX: Field<Text> = Field::new("nested_sandbox");
/// What the command wrote that is not kept.
pub const DISCARDED: Field<List> = Field::new("discarded");
/// The project's files that the command changed.
pub const FILES: Field<Data<Value>> = Field::new("files");
/// Notes on what was carried to the host's repository.
pub const GIT: Field<Data<Option<Vec<String>>>> = Field::new("git");
/// What could not be carried there.
pub const NOT_SAVED: Field<Data<Option<Vec<String>>>> = Field::new("not_saved");

// Recording and replay.

/// Whether it is a `run --learn`, which admits every public host.
pub const LEARN: Field<Flag> = Field::new("learn");
/// Whether the sandbox's exchanges are recorded.
pub const RECORD: Field<Flag> = Field::new("record");
/// What the sandbox replays.
pub const REPLAY: Field<Data<crate::recording::Replay>> = Field::new("replay");
/// The digest of a recorded exchange.
pub const EXCHANGE: Field<Text> = Field::new("exchange");
/// The position, in the replay's index, of the exchange that answers this request.
pub const REPLAYED: Field<Number> = Field::new("replayed");

// Operators and `control`.

/// The sandbox's own rules, as they were given.
pub const ALLOW: Field<Data<Value>> = Field::new("allow");
/// Whether the profile holds only for the hosts of those rules.
pub const ONLY_ALLOWED: Field<Flag> = Field::new("only_allowed");
/// The inode of the sandbox's network namespace.
pub const NAMESPACE: Field<Number> = Field::new("namespace");
/// The time since the machine started, which is the clock that a process's start is told by.
pub const UPTIME_MS: Field<Number> = Field::new("uptime_ms");
/// The sandbox's processes that went on running at a switch.
pub const RUNNING: Field<List> = Field::new("running");
/// Those that were killed for it.
pub const KILLED: Field<List> = Field::new("killed");
/// Who did it.
pub const OPERATOR: Field<Text> = Field::new("operator");
/// The operator's note.
pub const NOTE: Field<Text> = Field::new("note");
/// How many uses a grant has. Null is any number.
pub const USES: Field<Number> = Field::new("uses");
/// When the operator answered.
pub const DECIDED: Field<Text> = Field::new("decided");
/// What the broker saw of a held request.
pub const FACTS: Field<Data<Map<String, Value>>> = Field::new("facts");
/// What a broker's confinement enforces.
pub const CONFINEMENT: Field<Data<Value>> = Field::new("confinement");
/// How a process ended.
pub const EXIT_STATUS: Field<Text> = Field::new("status");
/// How many requests could not be recorded.
pub const REQUESTS: Field<Number> = Field::new("requests");
/// The length of a damaged end of a file.
pub const BYTES: Field<Number> = Field::new("bytes");
/// The digest under which that end is kept.
pub const SET_ASIDE: Field<Text> = Field::new("set_aside");
