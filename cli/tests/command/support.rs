//! Runs the command, and reads what it printed.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;
use tempfile::NamedTempFile;

pub(crate) const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

/// Two streams, a pointer that is used twice, and two blocks that are never freed.
pub(crate) const CLEAN: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:01.000000,allocate,0x7f9a00000000,154389504,0x0
1,00:00:01.000282,allocate,0x7f9b00010000,512,0x55aa10
2,00:00:01.100282,allocate,0x7f9b00020000,65536,0x0
1,00:00:01.200282,free,0x7f9b00010000,512,0x55aa10
2,00:00:01.300282,allocate,0x7f9b00010000,1234,0x0
1,00:00:02.500000,free,0x7f9a00000000,154389504,0x0
";
pub(crate) const CLEAN_TOTALS: [u64; 4] = [4, 154_456_274, 2, 66_770];

/// Each recorded log with its allocations, peak live bytes and unfreed allocations.
pub(crate) const RECORDED: [(&str, [u64; 3]); 5] = [
    ("gpt2-train", [25_871, 14_609_727_464, 3]),
    ("resnet-train", [14_152, 11_888_963_376, 3]),
    ("llama-generate", [44_359, 2_432_892_265, 0]),
    ("gnn-train", [8_396, 9_178_456_072, 0]),
    ("image-pipeline", [8_700, 3_161_427_667, 0]),
];

pub(crate) fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../traces/{name}.csv.gz"))
}

/// The command, with no GPU in sight and none of the caller's settings.
pub(crate) fn gpugc() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpugc"));
    for name in ["GPUGC_BACKEND", "GPUGC_BUDGET", "RUST_LOG"] {
        command.env_remove(name);
    }
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub(crate) fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file
}

pub(crate) fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn saved_snapshot(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/snapshots").join(name)
}

/// The value as a pickle of protocol 2. It may have whole numbers, text, arrays and objects.
pub(crate) fn pickle(value: &Value) -> Vec<u8> {
    fn text(text: &str) -> Vec<u8> {
        [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
    }
    fn encode(value: &Value) -> Vec<u8> {
        let (start, items, end): (&[u8], Vec<u8>, &[u8]) = match value {
            Value::String(value) => return text(value),
            Value::Array(items) => (b"](", items.iter().flat_map(encode).collect(), b"e"),
            Value::Object(items) => {
                let items = items.iter().flat_map(|(key, item)| [text(key), encode(item)]);
                (b"}(", items.flatten().collect(), b"u")
            }
            number => (b"\x8a\x09", number.as_u64().unwrap().to_le_bytes().into(), b"\0"),
        };
        [start, &items, end].concat()
    }
    [b"\x80\x02", &encode(value)[..], b"."].concat()
}

/// With `--json`, and on the simulator unless `flags` names a back end.
pub(crate) fn replay_path(path: &Path, flags: &str) -> Run {
    let mut command = gpugc();
    command.env("GPUGC_BACKEND", "sim").args(["replay", "--json"]).arg(path);
    Run::of(command.args(flags.split_whitespace()))
}

pub(crate) fn replay(log: impl AsRef<[u8]>, flags: &str) -> Run {
    replay_path(file(log).path(), flags)
}

pub(crate) fn inspect_path(path: &Path) -> Run {
    Run::of(gpugc().args(["inspect", "--json"]).arg(path))
}

pub(crate) fn inspect(log: impl AsRef<[u8]>) -> Run {
    inspect_path(file(log).path())
}

#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) status: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Run {
    pub(crate) fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [out, err] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
        Self { status: status.code(), out, err }
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.status, Some(0), "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    pub(crate) fn number(&self, key: &str) -> u64 {
        self.json()[key].as_u64().unwrap()
    }

    #[track_caller]
    pub(crate) fn totals(&self) -> [u64; 4] {
        let json = self.json();
        ["allocations", "peak_live_bytes", "unfreed_allocations", "unfreed_bytes"]
            .map(|key| json[key].as_u64().unwrap())
    }

    #[track_caller]
    pub(crate) fn assert_stops(&self, status: i32, message: &str) {
        assert_eq!((self.status, self.out.as_str()), (Some(status), ""), "{}", self.err);
        assert!(self.err.contains(message), "no {message:?} in {}", self.err);
    }
}
