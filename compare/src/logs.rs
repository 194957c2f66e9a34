//! Allocation logs in RMM's CSV format, as scripts for one stream. The command's reader parses them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Cursor;
use std::path::Path;

use crate::Result;
use crate::script::{Op, Script};

/// More than any device has, and small enough that sums and budgets cannot overflow.
const SIZE_LIMIT: u64 = 1 << 48;

pub(crate) struct Log {
    pub(crate) name: String,
    file: Cow<'static, [u8]>,
}

macro_rules! embedded {
    ($($name:literal),+) => {
        vec![$(Log {
            name: $name.into(),
            file: Cow::Borrowed(include_bytes!(concat!("../../traces/", $name, ".csv.gz"))),
        }),+]
    };
}

impl Log {
    pub(crate) fn recorded() -> Vec<Self> {
        embedded!("gpt2-train", "resnet-train", "llama-generate", "gnn-train", "image-pipeline")
    }

    /// Reads the file, checks that it is a log, and warns of the rows that are skipped.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(".gz").trim_end_matches(".csv").into();
        let log = Self { name, file: file.into() };
        for warning in log.read()?.1 {
            eprintln!("warning: the log {}, {warning}", log.name);
        }
        Ok(log)
    }

    pub(crate) fn script(&self) -> Result<Script> {
        Ok(self.read()?.0)
    }

    /// The script, and the reader's warnings.
    fn read(&self) -> Result<(Script, Vec<String>)> {
        let refuse = |cause: &str| format!("the log {}: {cause}", self.name);
        let (mut ops, mut live) = (Vec::new(), BTreeSet::new());
        let read = gpugc_cli::read_log(Cursor::new(self.file.clone()), |line, slot, allocated| {
            match allocated {
                // A script cannot hold an empty block, since zero bytes mean a free.
                Some(0) => {}
                Some(SIZE_LIMIT..) => return Err(format!("line {line} has a bad size")),
                Some(bytes) => {
                    live.insert(slot);
                    ops.push(Op::allocate(slot, bytes as usize));
                }
                None => ops.extend(live.take(&slot).map(Op::free)),
            }
            Ok(())
        });
        let warnings = read.map_err(|cause| refuse(&cause))?;
        // What the program never freed is freed at the end, so that the script can be played again.
        ops.extend(live.into_iter().map(Op::free));
        if ops.is_empty() {
            return Err(refuse("it allocates nothing").into());
        }
        Ok((Script::of(ops), warnings))
    }
}
