//! Recognises the files that people try by mistake, and says how to get one that works.

use memchr::memmem;

use super::snapshot::HOW_TO_RECORD;

/// How much of a file's start is needed.
pub(super) const TELLING_BYTES: usize = 4096;

const ZIP: &[u8] = b"PK\x03\x04";
const CONTAINERS: [(&[u8], &str); 5] = [
    (ZIP, "a zip archive or a workbook"),
    (b"\xd0\xcf\x11\xe0", "a workbook"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zX", "compressed with xz"),
    (b"BZh9", "compressed with bzip2"),
];
const HOW_TO_LOG: &str = "to get RMM's log, call rmm.reinitialize(logging=True, \
    log_file_name=\"log.csv\"), or use logging_resource_adaptor in C++";

/// Whether the first four bytes are those of an archive, or of a compression other than gzip.
pub(super) fn is_container(start: &[u8]) -> bool {
    CONTAINERS.iter().any(|(magic, _)| start.starts_with(magic))
}

/// What to say of a file that starts like this. It is asked only once reading has failed, so a
/// log's title cannot mislead it.
pub(super) fn describe(start: &[u8]) -> Option<String> {
    let has = |text: &str| memmem::find(start, text.as_bytes()).is_some();
    let not_a_snapshot =
        |what| format!("this is {what}, and not a memory snapshot; {HOW_TO_RECORD}");
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let is_json = matches!(text, [b'{', ..] | [b'[', b'{' | b'[' | b'\n' | b'\r', ..]);
    Some(if start.starts_with(ZIP) && has("/data.pkl") {
        not_a_snapshot("a file from torch.save, such as a checkpoint")
    } else if let Some((_, what)) = CONTAINERS.iter().find(|(magic, _)| start.starts_with(magic)) {
        format!("this is {what}; a log is CSV or a PyTorch memory snapshot, plain or gzipped")
    } else if has("RMM LOG BEGIN") || is_spdlog(text) {
        format!("this looks like RMM's debug log, and not its log of allocations; {HOW_TO_LOG}")
    } else if has("NVIDIA Tegra Profiler Report") || start.starts_with(b"NVR\0") {
        neither("an Nsight report")
    } else if start.starts_with(b"SQLite format 3") {
        neither("an SQLite database, such as Nsight Systems and nvprof export")
    } else if text.starts_with(b"<") && (has("MemoryViz.js") || has("d3-brush")) {
        "this is a page from PyTorch's _memory_viz; give the pickle that it was made from".into()
    } else if text.starts_with(b"<") {
        neither("HTML or XML")
    } else if is_json && ["\"traceEvents\"", "\"schemaVersion\"", "\"ph\""].into_iter().any(has) {
        not_a_snapshot("a Chrome trace, such as PyTorch's profiler exports")
    } else if is_json && (has("\"segments\"") || has("\"total_size\"")) {
        "this is a memory snapshot as JSON; save it with pickle.dump instead".into()
    } else if is_json {
        neither("JSON")
    } else if [b"(dp0", b"(lp0"].iter().any(|magic| start.starts_with(*magic))
        || matches!(start, [b'}' | b']', b'q', 0, ..])
    {
        "this is a pickle of protocol 0 or 1; save it again with Python's default protocol".into()
    } else if has("PyTorch CUDA memory summary") {
        not_a_snapshot("the table from torch.cuda.memory_summary()")
    } else {
        return None;
    })
}

fn neither(what: &str) -> String {
    format!(
        "this is {what}, and not an allocation log or a memory snapshot; {HOW_TO_LOG}; {HOW_TO_RECORD}"
    )
}

/// Whether it starts like `[ 4711][10:15:02:123456][error ] `, as RMM's messages do.
fn is_spdlog(text: &[u8]) -> bool {
    let mut fields = text.splitn(4, |&byte| byte == b']');
    let mut field = || fields.next().and_then(|field| field.strip_prefix(b"["));
    matches!([field(), field(), field()], [Some(_), Some(time), Some(_)] if time.contains(&b':'))
}
